// The work of `conga bench suite`, in MPI. compare.py builds and runs it.
//
// Usage: mpiexec -n RANKS mpi_suite [TEST...]
// Prints `test,bytes,microseconds`, and aborts if a result is wrong.

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define KIB (1 << 10)
#define MIB (1 << 20)
#define ROUNDS 7
#define ROUND_SECONDS 0.02
#define BURST 64 // Messages that a stream sends before it waits for the receiver.
#define HEAP_BYTES (64 * MIB) // Every size uses the front of an allocation this large.

typedef enum { PINGPONG, STREAM, BARRIER, ALLREDUCE, BROADCAST, ALLGATHER, REDUCE_SCATTER, ALLTOALL, PUT } Test;

static const struct {
    const char *name;
    int operations; // In one call.
    int sizes[7];   // In bytes, of the larger buffer, up to a -1.
} TESTS[] = {
    [PINGPONG] = {"pingpong", 2, {8, 4 * KIB, 64 * KIB, MIB, -1}},
    [STREAM] = {"stream", BURST, {8, 4 * KIB, 64 * KIB, MIB, -1}},
    [BARRIER] = {"barrier", 1, {0, -1}},
    [ALLREDUCE] = {"allreduce", 1, {8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB, -1}},
    [BROADCAST] = {"broadcast", 1, {4 * KIB, MIB, 16 * MIB, -1}},
    [ALLGATHER] = {"allgather", 1, {4 * KIB, MIB, 16 * MIB, -1}},
    [REDUCE_SCATTER] = {"reduce_scatter", 1, {4 * KIB, MIB, 16 * MIB, -1}},
    [ALLTOALL] = {"alltoall", 1, {4 * KIB, MIB, 16 * MIB, -1}},
    [PUT] = {"put", 1, {8, 4 * KIB, 64 * KIB, MIB, -1}},
};

static int me, ranks;
static float *original, *input, *output;
static MPI_Win window;

// Small whole numbers, whose sum is exact in any order.
static float given(int rank, int index) { return (float)(1 + rank + index % 251); }

static float total(int index) { return ranks * (given(0, index) + given(ranks - 1, index)) / 2; }

static float *rewritten(int count) { return memcpy(input, original, count * sizeof(float)); }

static void pingpong(int count) {
    if (me == 0) MPI_Send(input, count, MPI_FLOAT, 1, 0, WORLD);
    if (me <= 1) MPI_Recv(input, count, MPI_FLOAT, 1 - me, 0, WORLD, MPI_STATUS_IGNORE);
    if (me == 1) MPI_Send(input, count, MPI_FLOAT, 0, 0, WORLD);
}

static void stream(int count) {
    MPI_Request burst[BURST];
    if (me == 0) {
        for (int each = 0; each < BURST; each++) MPI_Isend(input, count, MPI_FLOAT, 1, 0, WORLD, burst + each);
        MPI_Waitall(BURST, burst, MPI_STATUSES_IGNORE);
        MPI_Recv(output, 0, MPI_FLOAT, 1, 0, WORLD, MPI_STATUS_IGNORE);
    } else if (me == 1) {
        for (int each = 0; each < BURST; each++)
            MPI_Irecv(output + each * count, count, MPI_FLOAT, 0, 0, WORLD, burst + each);
        MPI_Waitall(BURST, burst, MPI_STATUSES_IGNORE);
        MPI_Send(input, 0, MPI_FLOAT, 0, 0, WORLD);
    }
}

// `block` is a rank's share of `count`, passed in so that no division is timed.
static void call(Test test, int count, int block) {
    switch (test) {
    case PINGPONG: pingpong(count); break;
    case STREAM: stream(count); break;
    case BARRIER: MPI_Barrier(WORLD); break;
    case ALLREDUCE: MPI_Allreduce(MPI_IN_PLACE, rewritten(count), count, MPI_FLOAT, MPI_SUM, WORLD); break;
    case BROADCAST: MPI_Bcast(me == 0 ? rewritten(count) : input, count, MPI_FLOAT, 0, WORLD); break;
    case ALLGATHER: MPI_Allgather(rewritten(block), block, MPI_FLOAT, output, block, MPI_FLOAT, WORLD); break;
    case REDUCE_SCATTER:
        MPI_Reduce_scatter_block(rewritten(block * ranks), output, block, MPI_FLOAT, MPI_SUM, WORLD);
        break;
    case ALLTOALL: MPI_Alltoall(rewritten(block * ranks), block, MPI_FLOAT, output, block, MPI_FLOAT, WORLD); break;
    case PUT:
        if (me != 0) break;
        MPI_Put(input, count, MPI_FLOAT, 1, 0, count, MPI_FLOAT, window);
        MPI_Win_flush(1, window);
    }
}

// Whether this rank holds the serial answer. `part` is its part of the window.
static bool is_right(Test test, int count, int block, const float *part) {
#define ALL(length, condition)                                                                                         \
    for (int at = 0; at < (length); at++)                                                                              \
        if (!(condition)) return false
    switch (test) {
    case PINGPONG: ALL(me <= 1 ? count : 0, input[at] == given(0, at)); break;
    case STREAM: ALL(me == 1 ? BURST * count : 0, output[at] == given(0, at % count)); break;
    case BARRIER: break;
    case ALLREDUCE: ALL(count, input[at] == total(at)); break;
    case BROADCAST: ALL(count, input[at] == given(0, at)); break;
    case ALLGATHER: ALL(block * ranks, output[at] == given(at / block, at % block)); break;
    case REDUCE_SCATTER: ALL(block, output[at] == total(me * block + at)); break;
    case ALLTOALL: ALL(block * ranks, output[at] == given(at / block, me * block + at % block)); break;
    case PUT: ALL(me == 1 ? count : 0, part[at] == given(0, at)); break;
    }
    return true;
}

// The slowest rank's seconds for each call.
static double timed(Test test, int count, int calls) {
    int block = count / ranks;
    MPI_Barrier(WORLD);
    double began = MPI_Wtime();
    for (int left = calls; left > 0; left--) call(test, count, block);
    double mine = MPI_Wtime() - began, slowest;
    MPI_Allreduce(&mine, &slowest, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return slowest / calls;
}

static double median_seconds(Test test, int count) {
    timed(test, count, 2);
    double fit = ROUND_SECONDS / timed(test, count, 3), sorted[ROUNDS];
    int calls = fit > 20000 ? 20000 : fit > 2 ? (int)fit : 2;
    for (int done = 0; done < ROUNDS; done++) {
        double seconds = timed(test, count, calls);
        int place = done;
        for (; place > 0 && sorted[place - 1] > seconds; place--) sorted[place] = sorted[place - 1];
        sorted[place] = seconds;
    }
    return sorted[ROUNDS / 2];
}

static void fail(const char *subject, const char *problem) {
    fprintf(stderr, "%s %s\n", subject, problem);
    MPI_Abort(WORLD, 1);
}

static void row(Test test, int bytes) {
    int count = bytes / sizeof(float);
    float *part = NULL;
    rewritten(count);
    memset(output, 0, test == STREAM ? BURST * bytes : bytes);
    if (test == PUT) {
        MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, WORLD, &part, &window);
        MPI_Win_lock_all(0, window);
    }
    double microseconds = 1e6 * median_seconds(test, count) / TESTS[test].operations;
    if (test == PUT) MPI_Win_sync(window);
    if (!is_right(test, count, count / ranks, part)) fail(TESTS[test].name, "gave a wrong result");
    if (test == PUT) {
        MPI_Win_unlock_all(window);
        MPI_Win_free(&window);
    }
    if (me == 0) printf("%s,%d,%.3f\n", TESTS[test].name, bytes, microseconds);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &me);
    MPI_Comm_size(WORLD, &ranks);
    if (ranks < 2) fail(argv[0], "needs two ranks or more");
    original = malloc(HEAP_BYTES), input = malloc(HEAP_BYTES), output = malloc(HEAP_BYTES);
    if (!original || !input || !output) fail(argv[0], "is out of memory");
    for (int at = 0; at < HEAP_BYTES / (int)sizeof(float); at++) original[at] = given(me, at);

    for (Test test = PINGPONG; test <= PUT; test++) {
        bool wanted = argc == 1;
        for (char **name = argv + 1; *name; name++) wanted |= strcmp(*name, TESTS[test].name) == 0;
        for (const int *bytes = TESTS[test].sizes; wanted && *bytes >= 0; bytes++) row(test, *bytes);
    }
    return MPI_Finalize();
}
