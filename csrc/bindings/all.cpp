// The bindings as one unit. Instantiating pybind11 once, not for each file, halves their build
// time.
#include "bindings/devices.cpp"
#include "bindings/dlpack.cpp"
#include "bindings/images.cpp"
#include "bindings/module.cpp"
#include "bindings/orders.cpp"
#include "bindings/plans.cpp"
#include "bindings/ragged.cpp"
#include "bindings/refill.cpp"
