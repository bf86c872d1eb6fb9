# The native modules. Neither links torch, so they build in isolation and outlive its upgrades.
cmake_minimum_required(VERSION 3.25)
project(mlic_fast LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "mlic_fast needs a C++17 compiler, and found none that works. Install one "
    "(Debian, Ubuntu: apt install g++; Fedora: dnf install gcc-c++), or name it in CXX.")
endif()
enable_language(CXX)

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
  message(FATAL_ERROR "mlic_fast needs Python 3.11 or later, with its headers "
    "(Debian, Ubuntu: apt install python3-dev).")
endif()
find_package(pybind11 CONFIG REQUIRED)

set(MLIC_FAST_WARNINGS -Wall -Wextra)
if(MLIC_FAST_WERROR)
  list(APPEND MLIC_FAST_WARNINGS -Werror)
endif()

include_directories(csrc)
add_subdirectory(csrc/cpu)
add_subdirectory(csrc/cuda)
