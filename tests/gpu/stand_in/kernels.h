// How the stand-in's driver calls its kernels.

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

struct Grid { unsigned blocks, threads; };

// Gives the host memory behind a range of device addresses, if the kernel may touch it.
using Reach = std::function<char *(uint64_t address, uint64_t bytes)>;
// A kernel with a copy of its parameters.
using Launch = std::function<void(Reach)>;
using Kernel = Launch (*)(void **parameters, Grid);
using Entries = std::map<std::string, Kernel>;

// By the name of their type, which is that of their PTX file.
inline std::map<std::string, Entries> &builtin_kernels() {
    static auto &all = *new std::map<std::string, Entries>;
    return all;
}

// For a kernel that takes `(T *totals, const T *next, u64 len)`.
template <class T, class Body> Launch pairwise(void **parameters, Body body) {
    auto word = [&](int index) { return *static_cast<uint64_t *>(parameters[index]); };
    return [totals = word(0), next = word(1), len = word(2), body](Reach reach) {
        body(reinterpret_cast<T *>(reach(totals, len * sizeof(T))), reinterpret_cast<T *>(reach(next, len * sizeof(T))), len);
    };
}
