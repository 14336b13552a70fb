// A stand-in for libcuda, in which host memory plays several GPUs.
//
// Each stream's work runs late, and the streams take turns in a seeded order. What CUDA's manual calls an error is
// returned as one. What it calls undefined, such as freeing memory that another process has open, aborts the process.
// Freeing, unmapping, loading and unloading wait for all of a GPU's streams, as they may in the real driver.
//
// `stand_in(name)` gives a number that tests read or set. One that STAND_IN_<name> names starts with that value.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <fstream>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <sstream>
#include <thread>
#include <vector>

#include "kernels.h"

namespace {

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;
using Address = uint64_t;
using std::chrono::microseconds;

enum Status {
    OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, STUB_LIBRARY = 34, INVALID_DEVICE = 101, INVALID_CONTEXT = 201,
    PEER_ACCESS_UNSUPPORTED = 217, INVALID_PTX = 218, INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600,
    PEER_ACCESS_ALREADY_ENABLED = 704, ILLEGAL_INSTRUCTION = 715, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901, CAPTURE_ISOLATION = 905, CAPTURED_EVENT = 907,
};
enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Context;

struct Work {
    Clock::time_point due;
    std::function<bool()> is_ready;
    std::function<void()> run;
};

struct Stream {
    Context *context;
    // Conga's own have a priority, and users' do not.
    bool is_urgent = false;
    std::deque<Work> queue;
    uint64_t queued = 0, finished = 0;
    bool is_capturing = false, is_spoilt = false;
    CaptureMode mode = GLOBAL;
    std::thread::id capturer;
};

struct Context {
    int gpu, references = 0;
    std::set<int> peers;
    Stream *legacy = nullptr;
};

struct Event {
    Context *context;
    Stream *stream = nullptr;
    uint64_t place = 0;
    bool is_captured = false;
    bool is_reached() const { return !stream || stream->finished >= place; }
};

struct Module { Context *context; Entries entries; };
struct Function { Context *context; Kernel kernel; };

// The first page of an allocation's file: the processes that have it open.
struct Importers { std::atomic<int> pids[1024]; };
constexpr size_t PAGE = sizeof(Importers);

struct Memory {
    enum Kind { PLAIN, POOLED, IMPORTED } kind;
    size_t len;
    char *file;
    int descriptor, gpu, opens = 0;
    ino_t inode;
    Importers &importers() const { return *reinterpret_cast<Importers *>(file); }
};

struct IpcHandle { int64_t pid, descriptor, gpu, len, inode, unused[3]; };

// It is never destroyed, since threads outlive `main`.
struct State {
    std::mutex mutex;
    std::condition_variable changed, has_work;
    std::map<std::string, std::atomic<long>> numbers;
    std::vector<Context> contexts;
    std::vector<Stream *> streams;
    std::map<Address, Memory> memory;
    std::map<char *, size_t> pinned;
    std::mt19937 random;
} &state = *new State;

thread_local Context *current;
thread_local CaptureMode capture_mode = GLOBAL;

std::atomic<long> &number(const std::string &name, long usual = 0) {
    const char *given = state.numbers.contains(name) ? nullptr : getenv(("STAND_IN_" + name).c_str());
    return state.numbers.try_emplace(name, given ? atol(given) : usual).first->second;
}

[[noreturn]] void undefined(const char *what) {
    fprintf(stderr, "stand-in: %s\n", what);
    abort();
}

bool is_alive(int pid) {
    std::string line;
    std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/statm"), line);
    return !line.empty() && line[0] != '0';
}

void run_streams() {
    for (Lock lock(state.mutex);;) {
        std::vector<Stream *> ready;
        bool is_idle = true;
        for (Stream *stream : state.streams) {
            if (stream->queue.empty()) continue;
            is_idle = false;
            Work &work = stream->queue.front();
            bool is_held = stream->is_urgent && number("STALLED");
            if (!is_held && work.due <= Clock::now() && (!work.is_ready || work.is_ready())) ready.push_back(stream);
        }
        if (ready.empty()) {
            is_idle ? state.has_work.wait(lock) : void(state.has_work.wait_for(lock, microseconds(200)));
            continue;
        }
        Stream *stream = ready[state.random() % ready.size()];
        if (stream->queue.front().run && !number("BROKEN")) stream->queue.front().run();
        stream->queue.pop_front();
        stream->finished++;
        state.changed.notify_all();
    }
}

Stream *new_stream(Context *context) { return state.streams.emplace_back(new Stream{context}); }

// The legacy and the per-thread default streams are both the context's one.
Stream *named(Stream *stream) { return reinterpret_cast<uintptr_t>(stream) <= 2 ? current->legacy : stream; }

Status enqueue(Stream *given, std::function<void()> run, std::function<bool()> is_ready = nullptr) {
    Stream *stream = named(given);
    if (stream->context != current) return INVALID_HANDLE;
    if (stream->is_capturing) return stream->is_spoilt ? CAPTURE_INVALIDATED : OK;
    // A user's copy or kernel is later than Conga's, so that a missing wait for it shows.
    int most = !run ? 1 : !stream->is_urgent || state.random() % 16 == 0 ? 2000 : 200;
    stream->queue.push_back({Clock::now() + microseconds(state.random() % most), is_ready, run});
    stream->queued++;
    state.has_work.notify_one();
    return OK;
}

Status fault() { return number("BROKEN") ? ILLEGAL_INSTRUCTION : OK; }

void finish(Lock &lock, Stream *stream) {
    state.changed.wait(lock, [stream, queued = stream->queued] { return stream->finished >= queued; });
}

void finish_all(Lock &lock) {
    std::vector<std::pair<Stream *, uint64_t>> ends;
    for (Stream *stream : state.streams)
        if (stream->context == current) ends.emplace_back(stream, stream->queued);
    for (auto end : ends) state.changed.wait(lock, [end] { return end.first->finished >= end.second; });
}

// Spoils the captures that `forbids` picks. Returns whether there were any.
template <class Forbids> bool spoils(Forbids forbids) {
    bool any = false;
    for (Stream *stream : state.streams)
        if (stream->is_capturing && forbids(stream)) any = stream->is_spoilt = true;
    return any;
}

bool is_unsafe_now() {
    return capture_mode != RELAXED && spoils([](Stream *stream) {
        bool is_own = stream->capturer == std::this_thread::get_id();
        return is_own ? stream->mode != RELAXED : stream->mode == GLOBAL && capture_mode == GLOBAL;
    });
}

auto containing(Address address, size_t len) {
    auto found = state.memory.upper_bound(address);
    if (found == state.memory.begin()) return state.memory.end();
    --found;
    return address + len <= found->first + found->second.len ? found : state.memory.end();
}

// A copy reaches any GPU. A kernel reaches only its own, its peers and what it has opened.
char *reach(Address address, size_t len, Context *kernels = nullptr) {
    if (len == 0) return nullptr;
    auto found = containing(address, len);
    if (found == state.memory.end()) undefined("work touches memory that is not allocated, or no longer");
    int gpu = found->second.gpu;
    if (kernels && gpu != kernels->gpu && !kernels->peers.contains(gpu)) undefined("a kernel touches another GPU");
    return found->second.file + PAGE + (address - found->first);
}

bool is_pinned(const void *start, size_t len) {
    auto found = state.pinned.upper_bound(const_cast<char *>(static_cast<const char *>(start)));
    return found != state.pinned.begin() && static_cast<const char *>(start) + len <= (--found)->first + found->second;
}

// Device addresses cannot be read by the host, and are used again as soon as they are free.
Address add(Memory memory) {
    Address address = 1ull << 60;
    for (auto &[start, other] : state.memory) {
        if (address + memory.len <= start) break;
        address = (start + other.len + 511) / 256 * 256;
    }
    memory.file = static_cast<char *>(mmap(0, PAGE + memory.len, PROT_READ | PROT_WRITE, MAP_SHARED, memory.descriptor, 0));
    if (memory.file == MAP_FAILED) undefined("the host has no room for this test");
    state.memory.emplace(address, memory);
    return address;
}

void remove(Address address) {
    Memory memory = state.memory.extract(address).mapped();
    munmap(memory.file, PAGE + memory.len);
    close(memory.descriptor);
}

ino_t inode_of(int descriptor) {
    struct stat status {};
    fstat(descriptor, &status);
    return status.st_ino;
}

Status allocate(Address *address, size_t len, Memory::Kind kind) {
    if (number("USED") + len > size_t(number("ROOM", 8l << 30)) || number("ALLOCATIONS_LEFT", -1) == 0) return OUT_OF_MEMORY;
    number("ALLOCATIONS_LEFT") -= number("ALLOCATIONS_LEFT") > 0;
    int descriptor = memfd_create("gpu", MFD_CLOEXEC);
    if (ftruncate(descriptor, PAGE + len)) undefined("the host has no room for this test");
    *address = add({kind, len, nullptr, descriptor, current->gpu, 0, inode_of(descriptor)});
    memset(reach(*address, len), 0xee, std::min<size_t>(len, 1 << 20));
    number("USED") += len;
    return OK;
}

void release(Address address) {
    auto found = state.memory.find(address);
    if (found == state.memory.end() || found->second.kind == Memory::IMPORTED) undefined("this is no allocation to free");
    for (int pid : found->second.importers().pids)
        if (pid && is_alive(pid)) undefined("memory is freed while another process has it open");
    number("USED") -= found->second.len;
    remove(address);
}

// With PEER_ACCESS=n, GPUs reach each other only within groups of n.
bool are_peers(int a, int b) { return a / number("PEER_ACCESS", 64) == b / number("PEER_ACCESS", 64); }

Launch shift_and_add(void **parameters, Grid) {
    return pairwise<uint32_t>(parameters, [](uint32_t *totals, const uint32_t *next, uint64_t len) {
        for (uint64_t index = 0; index < len; index++) totals[index] = 3 * totals[index] + next[index];
    });
}

}  // namespace

#define LOCKED Lock lock(state.mutex)
#define IN_CONTEXT LOCKED; if (!current || !current->references) return INVALID_CONTEXT
#define UNSAFE_IN_CAPTURE if (is_unsafe_now()) return CAPTURE_UNSUPPORTED
// Older manuals list allocations among the calls that keep streams from overlapping.
#define MAY_SYNCHRONISE if (number("STRICT")) finish_all(lock)

extern "C" {

std::atomic<long> *stand_in(const char *name) { LOCKED; return &number(name); }

Status cuInit(unsigned) {
    LOCKED;
    if (!state.contexts.empty()) return OK;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES"), *rank = getenv("CONGA_RANK");
    std::istringstream list(visible ? visible : "");
    for (std::string gpu; std::getline(list, gpu, ',');) state.contexts.push_back({std::stoi(gpu)});
    for (int gpu = 0; !visible && gpu < number("GPUS", 1); gpu++) state.contexts.push_back({gpu});
    for (Context &context : state.contexts) context.legacy = new_stream(&context);
    number("ROOM", 8l << 30), number("ALLOCATIONS_LEFT", -1);
    state.random.seed(number("SEED") * 1000 + (rank ? atoi(rank) : 0));
    std::thread(run_streams).detach();
    return OK;
}

Status cuGetErrorString(Status status, const char **text) {
    *text = status == ILLEGAL_INSTRUCTION ? "an illegal instruction was encountered"
            : status == STUB_LIBRARY      ? "CUDA driver is a stub library"
                                          : (new std::string("error " + std::to_string(status)))->c_str();
    return OK;
}
Status cuGetErrorName(Status status, const char **text) { return cuGetErrorString(status, text); }

Status cuDeviceGetCount(int *count) { LOCKED; return *count = state.contexts.size(), OK; }
Status cuDeviceGet(int *device, int ordinal) { LOCKED; return *device = ordinal, size_t(ordinal) < state.contexts.size() ? OK : INVALID_DEVICE; }
Status cuDeviceGetAttribute(int *value, int, int) { return *value = 1, OK; }
Status cuDevicePrimaryCtxRetain(Context **context, int device) { LOCKED; return (*context = &state.contexts[device])->references++, OK; }
Status cuDevicePrimaryCtxRelease_v2(int device) { LOCKED; return state.contexts[device].references--, OK; }
Status cuCtxGetCurrent(Context **context) { return *context = current, OK; }
Status cuCtxSetCurrent(Context *context) { return current = context, OK; }
Status cuThreadExchangeStreamCaptureMode(CaptureMode *mode) { return std::swap(*mode, capture_mode), OK; }

Status cuCtxSynchronize() {
    IN_CONTEXT;
    if (spoils([](Stream *stream) { return stream->context == current; })) return CAPTURE_UNSUPPORTED;
    return finish_all(lock), fault();
}

Status cuCtxEnablePeerAccess(Context *peer, unsigned) {
    IN_CONTEXT;
    if (!are_peers(current->gpu, peer->gpu)) return PEER_ACCESS_UNSUPPORTED;
    return current->peers.insert(peer->gpu).second ? OK : PEER_ACCESS_ALREADY_ENABLED;
}

Status cuStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) {
    IN_CONTEXT;
    if (flags != 1) undefined("only streams that do not synchronise with the default one are modelled");
    return (*stream = new_stream(current))->is_urgent = priority < 0, OK;
}
Status cuStreamCreate(Stream **stream, unsigned flags) { return cuStreamCreateWithPriority(stream, flags, 0); }
Status cuStreamDestroy_v2(Stream *) { return OK; }

Status cuStreamSynchronize(Stream *given) {
    IN_CONTEXT;
    if (spoils([&](Stream *stream) { return stream == named(given); })) return CAPTURE_UNSUPPORTED;
    UNSAFE_IN_CAPTURE;
    return finish(lock, named(given)), fault();
}

Status cuStreamWaitEvent(Stream *given, Event *event, unsigned) {
    IN_CONTEXT;
    if (named(given)->is_capturing != event->is_captured) {
        spoils([&](Stream *stream) { return stream == named(given) || stream == event->stream; });
        return CAPTURE_ISOLATION;
    }
    return enqueue(given, nullptr, [seen = *event] { return seen.is_reached(); });
}

Status cuStreamWaitValue32_v2(Stream *stream, Address address, uint32_t value, unsigned flags) {
    IN_CONTEXT;
    if (flags != 0 || !is_pinned(reinterpret_cast<char *>(address), 4)) return INVALID_VALUE;
    return enqueue(stream, nullptr, [=] {
        if (!is_pinned(reinterpret_cast<char *>(address), 4)) undefined("a stream waits on memory that was freed");
        return int32_t(reinterpret_cast<std::atomic<uint32_t> *>(address)->load() - value) >= 0;
    });
}

Status cuStreamBeginCapture_v2(Stream *stream, CaptureMode mode) {
    IN_CONTEXT;
    stream->is_capturing = true, stream->is_spoilt = false, stream->mode = mode, stream->capturer = std::this_thread::get_id();
    return OK;
}
Status cuStreamIsCapturing(Stream *stream, int *status) { IN_CONTEXT; return *status = named(stream)->is_capturing, OK; }
Status cuStreamEndCapture(Stream *stream, void **graph) {
    IN_CONTEXT;
    stream->is_capturing = false, *graph = nullptr;
    return stream->is_spoilt ? CAPTURE_INVALIDATED : OK;
}

Status cuEventCreate(Event **event, unsigned) { IN_CONTEXT; return *event = new Event{current}, number("EVENTS")++, OK; }
Status cuEventDestroy_v2(Event *event) { LOCKED; return delete event, number("EVENTS")--, OK; }
Status cuEventRecord(Event *event, Stream *given) {
    IN_CONTEXT;
    Stream *stream = named(given);
    if (stream->context != event->context) return INVALID_HANDLE;
    return *event = {event->context, stream, stream->queued, stream->is_capturing}, OK;
}
Status cuEventQuery(Event *event) {
    LOCKED;
    if (event->is_captured) return spoils([&](Stream *stream) { return stream == event->stream; }), CAPTURED_EVENT;
    UNSAFE_IN_CAPTURE;
    return event->is_reached() ? fault() : NOT_READY;
}

Status cuMemAlloc_v2(Address *address, size_t len) {
    IN_CONTEXT;
    UNSAFE_IN_CAPTURE;
    MAY_SYNCHRONISE;
    return len ? allocate(address, len, Memory::PLAIN) : INVALID_VALUE;
}
Status cuMemFree_v2(Address address) { IN_CONTEXT; UNSAFE_IN_CAPTURE; return finish_all(lock), release(address), OK; }
Status cuMemAllocAsync(Address *address, size_t len, Stream *) {
    IN_CONTEXT;
    return *address = 0, len ? allocate(address, len, Memory::POOLED) : OK;
}
Status cuMemFreeAsync(Address address, Stream *stream) { IN_CONTEXT; return address ? enqueue(stream, [=] { release(address); }) : OK; }
Status cuMemGetAddressRange_v2(Address *start, size_t *len, Address address) {
    IN_CONTEXT;
    auto found = containing(address, 1);
    return found == state.memory.end() ? NOT_FOUND : (*start = found->first, *len = found->second.len, OK);
}

Status cuMemHostAlloc(char **start, size_t len, unsigned) {
    IN_CONTEXT;
    UNSAFE_IN_CAPTURE;
    MAY_SYNCHRONISE;
    if (number("ALLOCATIONS_LEFT") == 0) return OUT_OF_MEMORY;
    number("ALLOCATIONS_LEFT") -= number("ALLOCATIONS_LEFT") > 0;
    number("PINS")++, number("PINNED") += len;
    return state.pinned[*start = static_cast<char *>(aligned_alloc(256, (len + 255) / 256 * 256))] = len, OK;
}
Status cuMemFreeHost(char *start) {
    IN_CONTEXT;
    UNSAFE_IN_CAPTURE;
    finish_all(lock);
    return number("PINNED") -= state.pinned.extract(start).mapped(), free(start), OK;
}
Status cuMemHostGetDevicePointer_v2(Address *address, char *start, unsigned) {
    IN_CONTEXT;
    return *address = reinterpret_cast<Address>(start), is_pinned(start, 1) ? OK : INVALID_VALUE;
}

Status cuIpcGetMemHandle(IpcHandle *handle, Address address) {
    IN_CONTEXT;
    if (!number("IPC", 1)) return NOT_SUPPORTED;
    auto found = state.memory.find(address);
    if (found == state.memory.end() || found->second.kind != Memory::PLAIN) return INVALID_VALUE;
    Memory &memory = found->second;
    return *handle = {getpid(), memory.descriptor, memory.gpu, int64_t(memory.len), int64_t(memory.inode), {}}, OK;
}

Status cuIpcOpenMemHandle_v2(Address *address, IpcHandle handle, unsigned) {
    IN_CONTEXT;
    UNSAFE_IN_CAPTURE;
    MAY_SYNCHRONISE;
    if (handle.pid == getpid()) return INVALID_CONTEXT;
    bool is_visible = std::ranges::any_of(state.contexts, [&](Context &each) { return each.gpu == handle.gpu; });
    if (!is_visible || !are_peers(current->gpu, handle.gpu)) return PEER_ACCESS_UNSUPPORTED;
    number("STALLED") |= number("STALLS_ON_MAPPING");
    for (auto &[start, memory] : state.memory)
        if (memory.inode == ino_t(handle.inode) && memory.gpu == current->gpu) return memory.opens++, *address = start, OK;
    std::string path = "/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.descriptor);
    int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (descriptor < 0 || inode_of(descriptor) != ino_t(handle.inode)) {
        if (is_alive(handle.pid)) undefined("memory is opened after it was freed");
        return INVALID_HANDLE;
    }
    *address = add({Memory::IMPORTED, size_t(handle.len), nullptr, descriptor, current->gpu, 1, ino_t(handle.inode)});
    for (auto &pid : state.memory.at(*address).importers().pids)
        if (int none = 0; pid.compare_exchange_strong(none, getpid())) break;
    return number("MAPS")++, number("MAPPED")++, OK;
}

Status cuIpcCloseMemHandle(Address address) {
    IN_CONTEXT;
    UNSAFE_IN_CAPTURE;
    finish_all(lock);
    auto found = state.memory.find(address);
    if (found == state.memory.end() || found->second.kind != Memory::IMPORTED) undefined("this is no mapping to close");
    if (--found->second.opens) return OK;
    for (auto &pid : found->second.importers().pids)
        if (int own = getpid(); pid.compare_exchange_strong(own, 0)) break;
    return remove(address), number("MAPPED")--, OK;
}

// Memory that is not pinned is read at once, and written before the call returns.
Status cuMemcpyHtoDAsync_v2(Address into, const char *from, size_t len, Stream *stream) {
    IN_CONTEXT;
    if (!is_pinned(from, len))
        return enqueue(stream, [into, bytes = std::string(from, len)] { bytes.copy(reach(into, bytes.size()), bytes.size()); });
    return enqueue(stream, [=] { is_pinned(from, len) ? void(std::copy_n(from, len, reach(into, len))) : undefined("pinned memory was freed"); });
}
Status cuMemcpyDtoHAsync_v2(char *into, Address from, size_t len, Stream *stream) {
    IN_CONTEXT;
    Status status = enqueue(stream, [=] { std::copy_n(reach(from, len), len, into); });
    if (!is_pinned(into, len)) finish(lock, named(stream));
    return status;
}
Status cuMemcpyDtoDAsync_v2(Address into, Address from, size_t len, Stream *stream) {
    IN_CONTEXT;
    if (into != from && into < from + len && from < into + len) undefined("a copy's two sides overlap");
    number("COPIED") += len;
    return enqueue(stream, [=] { if (len) memmove(reach(into, len), reach(from, len), len); });
}
Status cuMemsetD8Async(Address into, char value, size_t len, Stream *stream) {
    IN_CONTEXT;
    return enqueue(stream, [=] { std::fill_n(reach(into, len), len, value); });
}

// It knows the product's PTX by its text, and one user's kernel by its name.
Status cuModuleLoadData(Module **module, const char *ptx) {
    IN_CONTEXT;
    finish_all(lock);
    if (strstr(ptx, "shift_and_add")) return *module = new Module{current, {{"shift_and_add", shift_and_add}}}, OK;
    for (auto &[type, entries] : builtin_kernels()) {
        std::ostringstream text;
        text << std::ifstream(PTX_FOLDER "/" + type + ".ptx").rdbuf();
        if (text.str() == ptx) return *module = new Module{current, entries}, OK;
    }
    return INVALID_PTX;
}
Status cuModuleGetFunction(Function **function, Module *module, const char *name) {
    IN_CONTEXT;
    if (!module->entries.contains(name)) return NOT_FOUND;
    return finish_all(lock), *function = new Function{module->context, module->entries[name]}, OK;
}
Status cuModuleUnload(Module *) { IN_CONTEXT; return finish_all(lock), OK; }

Status cuLaunchKernel(Function *function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned,
                      Stream *stream, void **parameters, void **) {
    IN_CONTEXT;
    if (function->context != current) return INVALID_HANDLE;
    return enqueue(stream, [launch = function->kernel(parameters, {blocks, threads}), context = current] {
        launch([context](Address address, size_t len) { return reach(address, len, context); });
    });
}

}  // extern "C"
