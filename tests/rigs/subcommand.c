/* Preloaded, it hides a first argument `serve` from a program. /proc still shows the whole command line. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

typedef int (*Main)(int, char **, char **);
typedef int (*Start)(Main, int, char **, void *, void *, void *, void *);

static Main real_main;

static int shifted_main(int argc, char **argv, char **env) {
    int hidden = argc > 1 && strcmp(argv[1], "serve") == 0;
    return real_main(argc - hidden, argv + hidden, env);
}

int __libc_start_main(Main main, int argc, char **argv, void *init, void *fini, void *rtld_fini, void *stack) {
    real_main = main;
    return ((Start)dlsym(RTLD_NEXT, "__libc_start_main"))(shifted_main, argc, argv, init, fini, rtld_fini, stack);
}
