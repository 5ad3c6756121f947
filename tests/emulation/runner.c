/* Runs exported programs on request, with every array against an inaccessible page.
 *
 * A request is 64-bit words: the length of a library's path, whether arrays end (or else start)
 * at their guard, the workspace's size, and the numbers of inputs and outputs. The path follows,
 * then each array as its size and its bytes. The answer is the outputs' bytes, then one more. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
    char *mapping, *data;
    size_t mapped, size;
} Block;

static void receive(void *data, size_t size) {
    if (fread(data, 1, size, stdin) != size) exit(0);
}

static size_t word(void) {
    uint64_t value;
    receive(&value, sizeof value);
    return value;
}

static Block guarded(size_t size, int at_end) {
    size_t page = sysconf(_SC_PAGESIZE), inner = (size + page - 1) / page * page;
    char *mapping = mmap(NULL, inner + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(mapping + page, inner, PROT_READ | PROT_WRITE);
    return (Block){mapping, mapping + page + (at_end ? inner - size : 0), inner + 2 * page, size};
}

static void serve(void) {
    size_t length = word(), at_end = word(), workspace_bytes = word();
    size_t inputs = word(), count = inputs + word();
    char path[length];
    receive(path, length);
    void *library = dlopen(path, RTLD_NOW);
    if (!library) {
        fprintf(stderr, "%s\n", dlerror());
        exit(1);
    }

    Block blocks[count + 1];
    void *arrays[count + 1];
    for (size_t i = 0; i < count; i++) {
        blocks[i] = guarded(word(), at_end);
        receive(arrays[i] = blocks[i].data, blocks[i].size);
    }
    blocks[count] = guarded(workspace_bytes, at_end);
    memset(blocks[count].data, 0xA5, workspace_bytes);

    void (*run)(void **, void **, void *) = dlsym(library, "program_run");
    run(arrays, arrays + inputs, blocks[count].data);

    for (size_t i = inputs; i < count; i++) fwrite(blocks[i].data, 1, blocks[i].size, stdout);
    putchar(0);
    fflush(stdout);
    for (size_t i = 0; i <= count; i++) munmap(blocks[i].mapping, blocks[i].mapped);
    dlclose(library);
}

int main(void) {
    for (;;) serve();
}
