// The work of `conga bench halo`, in MPI with subarray types.
//
// Usage: mpiexec -n RANKS mpi_halo
// Prints `test,bytes,microseconds`, and aborts if a ghost is wrong.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define SIDE 128
#define ROUNDS 7
#define ROUND_SECONDS 0.02

typedef enum { HALO, SERIAL, OVERLAPPED } Test;
static const char *NAMES[] = {"halo", "serial", "overlapped"};

static MPI_Comm grid;
static int start[3], interior[3], shape[3], beside[3][2];
static MPI_Datatype borders[3][2], ghosts[3][2];
static double *field, *next;

static MPI_Datatype face(int axis, int at) {
    int lens[3] = {interior[0], interior[1], interior[2]}, starts[3] = {1, 1, 1};
    lens[axis] = 1, starts[axis] = at;
    MPI_Datatype type;
    MPI_Type_create_subarray(3, shape, lens, starts, MPI_ORDER_C, MPI_DOUBLE, &type);
    MPI_Type_commit(&type);
    return type;
}

// A cell's value, unless it lies beyond more than so many faces.
static double value(int index, int faces) {
    int cell[3] = {index / shape[2] / shape[1], index / shape[2] % shape[1], index % shape[2]}, number = 0;
    for (int axis = 0; axis < 3; axis++) {
        faces -= cell[axis] == 0 || cell[axis] > interior[axis];
        number = number * SIDE + (start[axis] + cell[axis] + SIDE - 1) % SIDE;
    }
    return faces >= 0 ? number : -1;
}

static void sweep(const double *restrict from, double *restrict into) {
    int row = shape[2], plane = shape[1] * row;
    for (int z = 2; z < shape[0] - 2; z++)
        for (int y = 2; y < shape[1] - 2; y++)
            for (long at = z * plane + y * row + 2, end = at + row - 4; at < end; at++)
                into[at] = (from[at - plane] + from[at + plane] + from[at - row] + from[at + row] + from[at - 1] +
                            from[at + 1]) * (1.0 / 6.0);
}

static void call(Test test) {
    MPI_Request requests[12];
    for (int way = 0; way < 6; way++)
        MPI_Irecv(field, 1, ghosts[way / 2][way % 2], beside[way / 2][way % 2], way ^ 1, grid, requests + way);
    for (int way = 0; way < 6; way++)
        MPI_Isend(field, 1, borders[way / 2][way % 2], beside[way / 2][way % 2], way, grid, requests + 6 + way);
    if (test == OVERLAPPED) sweep(field, next);
    MPI_Waitall(12, requests, MPI_STATUSES_IGNORE);
    if (test == SERIAL) sweep(field, next);
}

// The slowest rank's mean time for a call.
static double round_seconds(Test test, int calls) {
    MPI_Barrier(grid);
    double began = MPI_Wtime();
    for (int each = 0; each < calls; each++) call(test);
    double seconds = (MPI_Wtime() - began) / calls;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, grid);
    return seconds;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

int main(int argc, char **argv) {
    int me, ranks, dims[3] = {0}, at[3];
    MPI_Init(&argc, &argv);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Dims_create(ranks, 3, dims);
    MPI_Cart_create(MPI_COMM_WORLD, 3, dims, (int[]){1, 1, 1}, 1, &grid);
    MPI_Comm_rank(grid, &me);
    MPI_Cart_coords(grid, me, 3, at);
    for (int axis = 0; axis < 3; axis++) {
        start[axis] = SIDE * at[axis] / dims[axis];
        interior[axis] = SIDE * (at[axis] + 1) / dims[axis] - start[axis];
        shape[axis] = interior[axis] + 2;
        MPI_Cart_shift(grid, axis, 1, &beside[axis][0], &beside[axis][1]);
    }
    for (int axis = 0; axis < 3; axis++) {
        ghosts[axis][0] = face(axis, 0), borders[axis][0] = face(axis, 1);
        borders[axis][1] = face(axis, interior[axis]), ghosts[axis][1] = face(axis, interior[axis] + 1);
    }
    int cells = shape[0] * shape[1] * shape[2];
    field = malloc(cells * sizeof(double)), next = malloc(cells * sizeof(double));
    if (!field || !next) MPI_Abort(grid, 1);

    for (Test test = HALO; test <= OVERLAPPED; test++) {
        for (int index = 0; index < cells; index++) next[index] = field[index] = value(index, 0);
        round_seconds(test, 2);
        int calls = ROUND_SECONDS / round_seconds(test, 3);
        double rounds[ROUNDS];
        for (int each = 0; each < ROUNDS; each++) rounds[each] = round_seconds(test, calls < 2 ? 2 : calls);
        qsort(rounds, ROUNDS, sizeof(double), ascending);
        for (int index = 0; index < cells; index++)
            if (field[index] != value(index, 1)) MPI_Abort(grid, 1);
        if (me == 0) printf("%s,%zu,%.3f\n", NAMES[test], SIDE * SIDE * SIDE * sizeof(double), 1e6 * rounds[ROUNDS / 2]);
    }
    return MPI_Finalize();
}
