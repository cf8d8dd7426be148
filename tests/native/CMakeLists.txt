# The extension for tests: the real CUDA sources against the host stand-in, and AVX-512 through
# SIMDe if SIMDE_INCLUDE is given. builds.py drives it.
cmake_minimum_required(VERSION 3.24...4.0)
project(samefeed_standin LANGUAGES CXX)
include(../../cmake/Samefeed.cmake)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

if(SIMDE_INCLUDE)
  list(FILTER SAMEFEED_HOST EXCLUDE REGEX "avx512")
  list(APPEND SAMEFEED_HOST avx512_emulated.cpp)
  set_source_files_properties(avx512_emulated.cpp PROPERTIES
    COMPILE_OPTIONS "${SAMEFEED_AVX2_FLAGS};-Wno-psabi;-isystem;${SIMDE_INCLUDE}")
  add_compile_definitions(SAMEFEED_EMULATED_AVX512)
endif()

# A GPU faults on a misaligned access, so these must too.
set_source_files_properties(${SAMEFEED_KERNELS} PROPERTIES LANGUAGE CXX
  COMPILE_OPTIONS "-xc++;-O1;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
set_source_files_properties(${SAMEFEED_BINDINGS} PROPERTIES COMPILE_OPTIONS -O0)

pybind11_add_module(_core NO_EXTRAS
  ${SAMEFEED_BINDINGS} ${SAMEFEED_HOST} ${SAMEFEED_RUNTIME} ${SAMEFEED_KERNELS}
  standin/devices.cpp standin/driver.cpp standin/events.cpp standin/graphs.cpp standin/memory.cpp
  standin/streams.cpp standin/warps.cpp)
target_compile_options(_core PRIVATE -O2)
target_include_directories(_core PRIVATE standin)
target_link_libraries(_core PRIVATE samefeed_options ${CMAKE_DL_LIBS})
