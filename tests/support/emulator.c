/* Runs kernels for `emulated.py`, on the processor that this was built for. Every message is words and bytes. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static int64_t word(void) {
    int64_t value;
    if (!fread(&value, 8, 1, stdin)) exit(0);
    return value;
}

static char *block(int64_t *size) {
    char *start = aligned_alloc(64, (*size = word()) / 64 * 64 + 64);
    return fread(start, 1, *size, stdin), start[*size] = 0, start;
}

int main(void) {
    for (int64_t size, answer;; fflush(stdout))
        if (word()) { /* A library's path and a function's name. */
            void *library = dlopen(block(&size), RTLD_NOW);
            answer = library ? (int64_t)dlsym(library, block(&size)) : 0;
            fwrite(&answer, 8, 1, stdout);
        } else { /* The address of `run`, whether to flush subnormals, a schedule, and the memory at each base. */
            int (*run)(void *, char **) = (int (*)(void *, char **))word();
            __asm__ volatile("msr fpcr, %0" : : "r"(word() << 24));
            char *schedule = block(&size);
            int64_t count = word(), sizes[count];
            char *bases[count];
            for (int i = 0; i < count; i++) bases[i] = block(&sizes[i]);
            answer = run(schedule, bases);
            fwrite(&answer, 8, 1, stdout), free(schedule);
            for (int i = 0; i < count; i++) fwrite(bases[i], 1, sizes[i], stdout), free(bases[i]);
        }
}
