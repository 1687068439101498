/* Preloaded into a process, makes its disk or its network slower by one millisecond.
   Built with -DDISK it delays every fsync. Otherwise it delays the first read after a send, so that
   a reply takes at least a millisecond, and a send that awaits none costs nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/socket.h>
#include <unistd.h>

#define WRAP(type, name, parameters, arguments, before) \
  type name parameters {                                \
    static type(*real) parameters;                      \
    if (!real) real = dlsym(RTLD_NEXT, #name);          \
    before;                                             \
    return real arguments;                              \
  }

#ifdef DISK
WRAP(int, fsync, (int file), (file), usleep(1000))
WRAP(int, fdatasync, (int file), (file), usleep(1000))
#else
#include <time.h>
#define MOST 4096
static long long due[MOST]; /* by socket, in microseconds */

static long long now(void) {
  struct timespec at;
  clock_gettime(CLOCK_MONOTONIC, &at);
  return at.tv_sec * 1000000LL + at.tv_nsec / 1000;
}

static void await(int socket) {
  long long left = due[socket % MOST] - now();
  if (left > 0) usleep(left);
}

WRAP(ssize_t, send, (int to, const void *data, size_t size, int flags), (to, data, size, flags),
     due[to % MOST] = now() + 1000)
WRAP(ssize_t, recv, (int from, void *data, size_t size, int flags), (from, data, size, flags), await(from))
#endif
