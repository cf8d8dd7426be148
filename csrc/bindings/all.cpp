// The bindings as one unit. Instantiating pybind11 once, not four times, halves their build time.
#include "bindings/devices.cpp"
#include "bindings/dlpack.cpp"
#include "bindings/module.cpp"
#include "bindings/plans.cpp"
