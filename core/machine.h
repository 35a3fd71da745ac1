// What Linux lets this process use. Limits come from its control group (a container's or a batch job's) and
// from the groups above that one, in either version of cgroups. Tests pass a `root` folder with a /proc and a
// /sys of their own.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace ft::detail::machine {

// The memory that this process can take before the kernel refuses it or kills something.
size_t available_bytes(const std::string& root = "");

// The CPU quota, rounded up to whole cores, or INT_MAX if there is none.
int cores_in_quota(const std::string& root = "");

// The numbers of the cores in this process's affinity mask.
std::vector<int> allowed_cores();
// How many cores fall to one of several processes, given the allowed cores of each. A core that several may
// use is shared evenly between them, and so is the quota.
int share_of_cores(std::span<const std::vector<int>> allowed, size_t process, int quota);

// For how long the calling thread has been ready to run but has had no core. It is 0 if the kernel does not
// count that.
double seconds_waited_for_a_core();

}  // namespace ft::detail::machine
