// Chooses the instruction set at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace samefeed::cpu {

// Those that this CPU runs, slowest first.
std::vector<std::string> supported_isas();

// Throws std::invalid_argument for one that is not supported.
void use_isa(const std::string& name);

// The fastest supported, unless `use_isa` chose another.
const Kernels& kernels();

}  // namespace samefeed::cpu
