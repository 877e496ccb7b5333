/* What the victim loads and unloads. */
#include <stdlib.h>

int triple(int number) {
    void *volatile block = malloc(200000);
    free(block);
    return 3 * number;
}
