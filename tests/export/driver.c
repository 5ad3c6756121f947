/* Runs an exported model as its header says, once for each set of inputs on standard input.
 * The arguments are the sizes of the inputs, then of the outputs. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

static _Alignas(64) char workspace[NET_WORKSPACE_BYTES];

int main(int argc, char **argv) {
    void *arrays[NET_INPUT_COUNT + NET_OUTPUT_COUNT + 1];
    void **outputs = arrays + NET_INPUT_COUNT;
    for (int i = 1; i < argc; i++) arrays[i - 1] = malloc(atol(argv[i]));
#ifdef NET_STATE_BYTES
    net_reset(outputs[NET_STATE_INDEX] = malloc(NET_STATE_BYTES));
#endif
    for (;;) {
        for (int i = 0; i < NET_INPUT_COUNT; i++)
            if (!fread(arrays[i], atol(argv[1 + i]), 1, stdin)) return 0;
        memset(workspace, 0xA5, sizeof workspace);
        net_run((const void *const *)arrays, outputs, workspace);
        for (int i = NET_INPUT_COUNT; i < argc - 1; i++)
            fwrite(arrays[i], atol(argv[1 + i]), 1, stdout);
    }
}
