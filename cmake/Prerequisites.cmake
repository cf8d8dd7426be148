# Finds what the build needs, and says in plain words what is missing.
include(CheckLanguage)

function(samefeed_require_compiler)
  check_language(CXX)
  if(NOT CMAKE_CXX_COMPILER)
    unset(CMAKE_CXX_COMPILER CACHE)  # so that the next attempt looks again
    message(FATAL_ERROR "samefeed needs a C++17 compiler: install g++, or set CXX")
  endif()
endfunction()

macro(samefeed_require_python)
  find_package(Python COMPONENTS Interpreter Development.Module)
  if(NOT Python_FOUND)
    message(FATAL_ERROR "samefeed needs Python's C headers: install python3-dev or python3-devel")
  endif()
endmacro()

# Sets `version` and CMAKE_CUDA_COMPILER if there is an nvcc 12 or later; else `version` is empty.
function(samefeed_find_nvcc version)
  set(${version} "" PARENT_SCOPE)
  set(name "$ENV{CUDACXX}")
  if(name STREQUAL "")
    set(name nvcc)
  endif()
  find_program(CMAKE_CUDA_COMPILER NAMES "${name}" NO_CMAKE_SYSTEM_PATH)
  if(NOT CMAKE_CUDA_COMPILER)
    if(NOT name STREQUAL "nvcc")
      message(FATAL_ERROR "CUDACXX is '${name}', and there is no such program")
    endif()
    return()
  endif()
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE banner)
  if(banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.0)
    set(${version} "${CMAKE_MATCH_1}" PARENT_SCOPE)
  else()
    message(WARNING "${CMAKE_CUDA_COMPILER} is not nvcc 12 or later, so it is not used")
    unset(CMAKE_CUDA_COMPILER CACHE)
  endif()
endfunction()

# This stops the build rather than leave CUDA out: pip shows nothing of a build that succeeds.
function(samefeed_require_working_nvcc)
  set(host "$ENV{CUDAHOSTCXX}")
  if(host STREQUAL "")
    set(host "${CMAKE_CUDA_HOST_COMPILER}")
  endif()
  list(TRANSFORM host PREPEND "--compiler-bindir=")
  file(WRITE "${CMAKE_BINARY_DIR}/probe.cu" "#include <cmath>\n__global__ void probe() {}\n")
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" ${host} -std=c++17 -ptx probe.cu
                  WORKING_DIRECTORY "${CMAKE_BINARY_DIR}"
                  RESULT_VARIABLE failed OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(failed)
    set(nvcc "${CMAKE_CUDA_COMPILER}")
    unset(CMAKE_CUDA_COMPILER CACHE)
    message(FATAL_ERROR "${nvcc} cannot compile an empty kernel:\n${output}\n"
      "  To build without CUDA, set SAMEFEED_CUDA=OFF.\n"
      "  To give nvcc a compiler that it supports, set CUDAHOSTCXX, such as CUDAHOSTCXX=g++-12.\n"
      "  To use another nvcc, set CUDACXX.")
  endif()
endfunction()
