/* The least time that the suite's calls can take over libfabric: bare loops in two pinned processes, which make the
 * operations that the fabric lane must and do nothing else. `compare.py --floors` builds and runs it.
 *
 * It is for the tcp provider, which needs no local registration. It prints test,bytes,microseconds.
 */
#define _GNU_SOURCE
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { ROUNDS = 7, KIB = 1 << 10, MIB = 1 << 20, PIECE = 512 * KIB, PACKET = 128 * KIB, NOTE = 104, KEY = 1 };

static int rank;
static struct fid_ep *endpoint;
static struct fid_cq *queue;
static fi_addr_t peer;
/* The peer may read and write `exposed`. */
static char *source, *exposed, *room, *packets[2];
/* Completions that nobody has waited for yet. */
static int received, finished;

static void check(long status) {
    if (status >= 0) return;
    fprintf(stderr, "libfabric: %s\n", fi_strerror(-status));
    exit(1);
}

static void progress(void) {
    struct fi_cq_msg_entry entry;
    long count = fi_cq_read(queue, &entry, 1);
    if (count == -FI_EAGAIN) return;
    check(count);
    ++*(entry.flags & FI_RECV ? &received : &finished);
}

#define POST(call) \
    for (long status; (status = (call)) != 0; progress()) \
        if (status != -FI_EAGAIN) check(status)

static void await(int *count) {
    while (*count == 0) progress();
    --*count;
}

/* Two receives are always posted, and packets fill them in turn. */
static void receive(void *into, size_t bytes) {
    static int next;
    await(&received);
    memcpy(into, packets[next], bytes);
    POST(fi_recv(endpoint, packets[next], PACKET, NULL, FI_ADDR_UNSPEC, NULL));
    next ^= 1;
}

/* A small packet from one rank to the other. */
static void note(int from) {
    if (from == rank) {
        POST(fi_inject(endpoint, source, NOTE, peer));
    } else {
        receive(room, 0);
    }
}

static void swap_notes(void) {
    note(rank);
    note(1 - rank);
}

static void fetch(char *into, size_t offset, size_t bytes) {
    POST(fi_read(endpoint, into, bytes, NULL, peer, offset, KEY, NULL));
    await(&finished);
}

/* A short send is copied into a registered packet and out of one. A long one is offered, read and confirmed. */
static void sendrecv(size_t bytes) {
    for (int from = 0; from < 2; from++) {
        if (bytes >= PACKET) {
            note(from);
            if (from != rank) fetch(exposed, 0, bytes);
            note(1 - from);
        } else if (from == rank) {
            memcpy(room, exposed, bytes);
            POST(fi_send(endpoint, room, bytes + NOTE, NULL, peer, NULL));
            await(&finished);
        } else {
            receive(exposed, bytes);
        }
    }
}

/* Each piece is announced and then read. The next announcement confirms it. */
static void allreduce(size_t bytes) {
    memcpy(exposed, source, bytes);
    for (size_t start = 0; start < bytes / 2; start += PIECE) {
        size_t ours = rank * bytes / 2 + start, theirs = (1 - rank) * bytes / 2 + start;
        swap_notes();
        fetch(room, ours, PIECE);
        float *restrict sums = (float *)(exposed + ours), *restrict terms = (float *)room;
        for (size_t i = 0; i < PIECE / sizeof *sums; i++) sums[i] += terms[i];
        swap_notes();
        fetch(exposed + theirs, theirs, PIECE);
    }
    swap_notes();
}

/* A put borrows its values only until it is issued, so they are copied. A flush waits until they have arrived. */
static void put(size_t bytes) {
    if (rank != 0) return;
    memcpy(room, source, bytes);
    struct iovec local = {room, bytes};
    struct fi_rma_iov remote = {0, bytes, KEY};
    struct fi_msg_rma message = {.msg_iov = &local, .iov_count = 1, .addr = peer, .rma_iov = &remote, .rma_iov_count = 1};
    POST(fi_writemsg(endpoint, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE));
    await(&finished);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static double most(double ours) {
    double theirs;
    POST(fi_inject(endpoint, &ours, sizeof ours, peer));
    receive(&theirs, sizeof theirs);
    return ours > theirs ? ours : theirs;
}

static double round_mean(void (*call)(size_t), size_t bytes, int calls) {
    most(0);
    double start = now();
    for (int i = 0; i < calls; i++) call(bytes);
    return most((now() - start) / calls);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void measure(const char *name, void (*call)(size_t), size_t bytes, int per_call) {
    round_mean(call, bytes, 2);
    int calls = 2 + 0.02 / round_mean(call, bytes, 3);
    double rounds[ROUNDS];
    for (int i = 0; i < ROUNDS; i++) rounds[i] = round_mean(call, bytes, calls);
    qsort(rounds, ROUNDS, sizeof *rounds, ascending);
    if (rank == 0) printf("%s,%zu,%.3f\n", name, bytes, rounds[ROUNDS / 2] * 1e6 / per_call);
}

static void pin(void) {
    cpu_set_t cpus;
    sched_getaffinity(0, sizeof cpus, &cpus);
    for (int cpu = 0, place = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus) && place++ != rank) CPU_CLR(cpu, &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);
}

static void connect_over(int socket) {
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_MSG | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    check(fi_getinfo(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), "127.0.0.1", NULL, FI_SOURCE, hints, &info));
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *addresses;
    struct fid_mr *region;
    check(fi_fabric(info->fabric_attr, &fabric, NULL));
    check(fi_domain(fabric, info, &domain, NULL));
    check(fi_av_open(domain, &(struct fi_av_attr){0}, &addresses, NULL));
    check(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_MSG}, &queue, NULL));
    check(fi_endpoint(domain, info, &endpoint, NULL));
    check(fi_ep_bind(endpoint, &addresses->fid, 0));
    check(fi_ep_bind(endpoint, &queue->fid, FI_SEND | FI_RECV));
    check(fi_enable(endpoint));
    check(fi_mr_reg(domain, exposed, 16 * MIB, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, KEY, 0, &region, NULL));
    char address[256];
    size_t len = sizeof address;
    check(fi_getname(&endpoint->fid, address, &len));
    if (write(socket, address, len) < 0 || read(socket, address, len) < 0) exit(1);
    check(fi_av_insert(addresses, address, 1, &peer, 0, NULL));
    for (int i = 0; i < 2; i++) POST(fi_recv(endpoint, packets[i], PACKET, NULL, FI_ADDR_UNSPEC, NULL));
    note(0);
}

int main(void) {
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) != 0) return 1;
    rank = fork() == 0;
    /* Neither process may spin for ever if the other has failed. */
    alarm(60);
    pin();
    char **buffers[] = {&source, &exposed, &room, &packets[0], &packets[1]};
    for (int i = 0; i < 5; i++) *buffers[i] = memset(malloc(16 * MIB), 1, 16 * MIB);
    connect_over(sockets[rank]);
    measure("sendrecv", sendrecv, 64 * KIB, 2);
    measure("sendrecv", sendrecv, MIB, 2);
    measure("allreduce", allreduce, MIB, 1);
    measure("allreduce", allreduce, 16 * MIB, 1);
    measure("put", put, 8, 1);
    measure("put", put, MIB, 1);
    return 0;
}
