# mlic_fast._cpu, which chooses among the instruction sets at run time.
include(kernels.cmake)
pybind11_add_module(_cpu NO_EXTRAS module.cpp)
target_compile_options(_cpu PRIVATE ${MLIC_FAST_WARNINGS} -O1)
add_cpu_kernels(_cpu)
