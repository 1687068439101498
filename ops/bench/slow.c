/* Preloaded into a process, makes its disk or its network slower by one millisecond.
   Built with -DDISK it delays every fsync, and otherwise every send. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/socket.h>
#include <unistd.h>

#define SLOW(type, name, parameters, arguments)          \
  type name parameters {                                 \
    static type(*real) parameters;                       \
    if (!real) real = dlsym(RTLD_NEXT, #name);           \
    usleep(1000);                                        \
    return real arguments;                               \
  }

#ifdef DISK
SLOW(int, fsync, (int file), (file))
SLOW(int, fdatasync, (int file), (file))
#else
SLOW(ssize_t, send, (int to, const void *data, size_t size, int flags), (to, data, size, flags))
#endif
