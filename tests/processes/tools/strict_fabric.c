/* A libfabric.so.1 that stands in front of the real one, which REAL_LIBFABRIC names. It makes the forgiving tcp
 * provider ask for what EFA and Slingshot do: local descriptors, virtual addresses, the provider's own keys, regions
 * that are bound to their endpoint, and room in each context. It aborts on a breach.
 *
 * FAULT adds one more hardship:
 *   memory     a process can register 1.5 MiB, which its packets take most of
 *   sleepless  a completion queue has no wait object, and writes and reads are in no order
 *   failing    a process's 10th and 40th reads and its 7th write are posted, and reported to have failed
 */
#include <dlfcn.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(fact) ((fact) ? (void)0 : (fprintf(stderr, "strict fabric: %s is false\n", #fact), abort()))
#define REAL(name) ((__typeof__(&name))dlsym(dlopen(getenv("REAL_LIBFABRIC"), RTLD_NOW), #name))

enum { MODES = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT, KEY_SHIFT = 16 };

struct region {
    struct fid_mr public, *real;
    const char *start;
    size_t len;
    uint64_t access, key;
    struct fid *endpoint;
};

/* The provider's tables, and their replacements. Only a rank's helper thread opens anything. */
static struct fi_ops_fabric real_fabric, fabric_calls;
static struct fi_ops_domain real_domain, domain_calls;
static struct fi_ops_mr real_regions, region_calls;
static struct fi_ops_msg real_messages, message_calls;
static struct fi_ops_rma real_rma, rma_calls;
static atomic_size_t registered, regions, refusals, reads, writes;

static int is_fault(const char *name) { return getenv("FAULT") && !strcmp(getenv("FAULT"), name); }

__attribute__((destructor)) static void report(void) {
    if (regions) printf("fabric: %zu reads, %zu writes, %zu refusals, %zu bytes left\n", reads, writes, refusals, registered);
}

static int close_region(struct fid *fid) {
    struct region *region = (struct region *)fid;
    registered -= region->len;
    REQUIRE(fi_close(&region->real->fid) == 0);
    free(memset(region, 0, sizeof *region));
    return 0;
}

static int bind_region(struct fid *fid, struct fid *endpoint, uint64_t flags) {
    REQUIRE(endpoint->fclass == FI_CLASS_EP && flags == 0);
    ((struct region *)fid)->endpoint = endpoint;
    return 0;
}

static int enable_region(struct fid *fid, int command, void *argument) {
    struct region *region = (struct region *)fid;
    REQUIRE(command == FI_ENABLE && !argument && region->endpoint);
    region->public.key = region->key;
    return 0;
}

static int open_region(struct fid *domain, const void *start, size_t len, uint64_t access, uint64_t offset,
                       uint64_t wanted_key, uint64_t flags, struct fid_mr **opened, void *context) {
    static struct fi_ops calls = {sizeof calls, close_region, bind_region, enable_region};
    (void)wanted_key;
    if (is_fault("memory") && registered + len > 3 << 19) {
        refusals++;
        return -FI_ENOMEM;
    }
    struct region *region = calloc(1, sizeof *region);
    /* The key holds the address, by which the peer turns a virtual address into the provider's offset. */
    uint64_t key = (uint64_t)start << KEY_SHIFT | (uint16_t)regions++;
    *region = (struct region){{{FI_CLASS_MR, context, &calls}, region, FI_KEY_NOTAVAIL}, NULL, start, len, access, key};
    REQUIRE(len > 0 && real_regions.reg(domain, start, len, access, offset, key, flags, &region->real, NULL) == 0);
    registered += len;
    *opened = &region->public;
    return 0;
}

static void check(struct fid_ep *endpoint, const char *start, size_t len, struct region *region, uint64_t access,
                  void *context) {
    REQUIRE(region && region->endpoint == &endpoint->fid && region->public.key == region->key);
    REQUIRE((region->access & access) && region->start <= start && start + len <= region->start + region->len);
    memset(context, 0xa5, sizeof(struct fi_context2));
}

static ssize_t post_receive(struct fid_ep *ep, void *start, size_t len, void *region, fi_addr_t from, void *context) {
    check(ep, start, len, region, FI_RECV, context);
    return real_messages.recv(ep, start, len, NULL, from, context);
}

static ssize_t post_send(struct fid_ep *ep, const void *start, size_t len, void *region, fi_addr_t to, void *context) {
    check(ep, start, len, region, FI_SEND, context);
    return real_messages.send(ep, start, len, NULL, to, context);
}

static ssize_t post_access(struct fid_ep *ep, struct fi_msg_rma message, uint64_t flags, uint64_t access) {
    struct fi_rma_iov remote = *message.rma_iov;
    void *none = NULL;
    check(ep, message.msg_iov->iov_base, message.msg_iov->iov_len, *message.desc, access, message.context);
    REQUIRE(remote.key != FI_KEY_NOTAVAIL && remote.addr >= remote.key >> KEY_SHIFT);
    remote.addr -= remote.key >> KEY_SHIFT;
    message.desc = &none, message.rma_iov = &remote;
    ssize_t status = (access == FI_READ ? real_rma.readmsg : real_rma.writemsg)(ep, &message, flags);
    if (status != 0) return status;
    size_t count = ++*(access == FI_READ ? &reads : &writes);
    return is_fault("failing") && (access == FI_READ ? count == 10 || count == 40 : count == 7) ? -FI_EIO : 0;
}

static ssize_t post_read(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    return post_access(ep, *message, flags, FI_READ);
}

static ssize_t post_write(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    REQUIRE(flags & FI_DELIVERY_COMPLETE);
    return post_access(ep, *message, flags, FI_WRITE);
}

/* What the provider itself said. */
static struct fi_info *lenient(const struct fi_info *strict) {
    struct fi_info *info = REAL(fi_dupinfo)(strict);
    info->domain_attr->mr_mode &= ~MODES;
    return info;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **opened, void *context) {
    int status = real_domain.endpoint(domain, lenient(info), opened, context);
    if (status != 0) return status;
    if (!message_calls.size) {
        message_calls = real_messages = *(*opened)->msg, rma_calls = real_rma = *(*opened)->rma;
        message_calls.recv = post_receive, message_calls.send = post_send;
        rma_calls.readmsg = post_read, rma_calls.writemsg = post_write;
    }
    (*opened)->msg = &message_calls, (*opened)->rma = &rma_calls;
    return 0;
}

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *attributes, struct fid_cq **opened, void *context) {
    if (is_fault("sleepless") && attributes->wait_obj != FI_WAIT_NONE) return -FI_ENOSYS;
    return real_domain.cq_open(domain, attributes, opened, context);
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **opened, void *context) {
    int status = real_fabric.domain(fabric, lenient(info), opened, context);
    if (status != 0) return status;
    if (!domain_calls.size) {
        memcpy(&real_domain, (*opened)->ops, offsetof(struct fi_ops_domain, endpoint2));
        domain_calls = real_domain, region_calls = real_regions = *(*opened)->mr;
        domain_calls.endpoint = open_endpoint, domain_calls.cq_open = open_queue, region_calls.reg = open_region;
    }
    (*opened)->ops = &domain_calls, (*opened)->mr = &region_calls;
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **opened, void *context) {
    int status = REAL(fi_fabric)(attributes, opened, context);
    if (status != 0) return status;
    if (!fabric_calls.size) {
        fabric_calls = real_fabric = *(*opened)->ops;
        fabric_calls.domain = open_domain;
    }
    (*opened)->ops = &fabric_calls;
    return 0;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **found) {
    REQUIRE((hints->domain_attr->mr_mode & MODES) == MODES && (hints->mode & FI_CONTEXT2));
    int status = REAL(fi_getinfo)(version, node, service, flags, lenient(hints), found);
    for (struct fi_info *info = status == 0 ? *found : NULL; info; info = info->next) {
        info->domain_attr->mr_mode |= MODES;
        if (is_fault("sleepless")) info->tx_attr->msg_order = 0;
    }
    return status;
}

uint32_t fi_version(void) { return REAL(fi_version)(); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }
const char *fi_strerror(int code) { return REAL(fi_strerror)(code); }
