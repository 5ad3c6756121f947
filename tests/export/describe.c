/* Prints what an exported header says of the first input. */
#include <stdio.h>

#include "net.h"

int main(void) {
    const int shape[NET_INPUT0_RANK] = NET_INPUT0_SHAPE;
    printf("%d %d %d %d %d %.12f %d\n%s", NET_INPUT0_RANK, shape[0], shape[1], NET_INPUT0_BYTES,
           (NET_INPUT0_TYPE)-1 < 0, NET_INPUT0_SCALE, NET_INPUT0_ZERO_POINT, NET_INPUT0_NAME);
}
