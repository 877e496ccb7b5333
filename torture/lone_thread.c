// A program with one thread, which is thus the one that memattach borrows. Usage: lone_thread busy|asleep
//
// Prints `READY <pid>`, and `BAD <reason>` on any damage. A busy one answers each line on standard input with `OK 0`.
// One that is asleep must never wake.
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static void require(int holds, const char *reason) {
    if (holds) return;
    dprintf(STDOUT_FILENO, "BAD %s (errno %d)\n", reason, errno);
    _exit(1);
}

#include "registers.h"

int main(int count, char **arguments) {
    dprintf(STDOUT_FILENO, "READY %d\n", getpid());
    if (count > 1 && !strcmp(arguments[1], "asleep")) {
        nanosleep(&(struct timespec){.tv_sec = 3600}, NULL);
        require(0, "the sleep has ended");
    }
    for (char letter;;) {
        keep_registers(10000000);
        if (poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 0) != 1) continue;
        if (read(STDIN_FILENO, &letter, 1) != 1) return 0;
        if (letter == '\n') dprintf(STDOUT_FILENO, "OK 0\n");
    }
}
