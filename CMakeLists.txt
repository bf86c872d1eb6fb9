# The native modules. Neither links torch, so they build in isolation and outlive its upgrades.
cmake_minimum_required(VERSION 3.25)
project(mlic_fast LANGUAGES NONE)

# The package also runs without its modules, more slowly, and `mlic-fast info` then says so.
macro(go_without needed)
  message(WARNING "mlic_fast is installed without its C++ kernels, which need ${needed}.")
  return()
endmacro()

if(CMAKE_HOST_WIN32 AND NOT DEFINED ENV{CXX})
  find_program(clang clang++)
  if(clang)
    set(ENV{CXX} "${clang}")
  endif()
endif()
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  go_without("a C++17 compiler (Debian, Ubuntu: apt install g++; macOS: xcode-select --install)")
endif()
enable_language(CXX)
# MSVC lacks the vector extensions. On Windows, GCC does not align the stack for AVX.
if(MSVC OR (WIN32 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU"))
  go_without("clang++ on Windows")
endif()

option(MLIC_FAST_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  go_without("the headers of Python (Debian, Ubuntu: apt install python3-dev)")
endif()
find_package(pybind11 CONFIG REQUIRED)

set(MLIC_FAST_WARNINGS -Wall -Wextra)
if(MLIC_FAST_WERROR)
  list(APPEND MLIC_FAST_WARNINGS -Werror)
endif()

include_directories(csrc)
add_subdirectory(csrc/cpu)
if(NOT WIN32) # there nvcc takes only MSVC for the host
  add_subdirectory(csrc/cuda)
endif()
