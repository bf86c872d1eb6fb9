# The package's CPU kernels in a program that needs no Python, for a cross compiler.
cmake_minimum_required(VERSION 3.25)
project(driver LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
set(MLIC_FAST_WARNINGS -Wall -Wextra -Werror)

include_directories(../../../csrc ${CMAKE_BINARY_DIR})
include(../../../csrc/cpu/kernels.cmake)
add_executable(driver driver.cpp)
target_compile_options(driver PRIVATE ${MLIC_FAST_WARNINGS})
add_cpu_kernels(driver)
