# mlic_fast._cuda, built whenever nvcc is found. It needs no GPU to build and only a driver to run.
set(wanted "$ENV{MLIC_FAST_CUDA}")
if(NOT wanted MATCHES "^[01]?$")
  message(FATAL_ERROR "MLIC_FAST_CUDA must be 0 or 1; got '${wanted}'")
elseif(wanted STREQUAL "0")
  message(STATUS "mlic_fast._cuda is not built: MLIC_FAST_CUDA=0")
  return()
endif()

include(architectures.cmake)
cuda_architectures("$ENV{TORCH_CUDA_ARCH_LIST}" architectures)

# CUDACXX, then CUDA_HOME as torch reads it, then the path, then the toolkit's usual place.
if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(nvcc)
    set(ENV{CUDACXX} "${nvcc}")
  endif()
endif()
check_language(CUDA)
set(obstacle "no nvcc was found that works with this C++ compiler")
if(CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES 75) # for CMake's own trial compilations
  enable_language(CUDA)
  set(obstacle "")
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
    set(obstacle "it needs CUDA 12 or later, and nvcc is ${CMAKE_CUDA_COMPILER_VERSION}")
  endif()
endif()
if(obstacle AND wanted STREQUAL "1")
  message(FATAL_ERROR "MLIC_FAST_CUDA=1, but mlic_fast._cuda cannot be built: ${obstacle}")
elseif(obstacle)
  message(STATUS "mlic_fast._cuda is not built: ${obstacle}")
  return()
endif()

pybind11_add_module(_cuda NO_EXTRAS
  module.cu
  aggregate.cu
  asymmetric_loss.cu
  graph_attention.cu
  graph_attention_backward.cu
  interaction.cu
  interaction_linear.cu
  peak_scores.cu
  reweight_adjacency.cu
)
set_target_properties(_cuda PROPERTIES
  CUDA_ARCHITECTURES "${architectures}"
  CUDA_RUNTIME_LIBRARY Static
  CUDA_STANDARD 17
  CUDA_STANDARD_REQUIRED ON
)

# nvcc would parse pybind11 once per architecture, so the binding goes to the C++ compiler.
list(TRANSFORM architectures REPLACE "(.+)-real" "sm_\\1" OUTPUT_VARIABLE names)
list(TRANSFORM names REPLACE "(.+)-virtual" "compute_\\1")
list(JOIN names " " names)
set_source_files_properties(module.cu PROPERTIES
  LANGUAGE CXX
  COMPILE_DEFINITIONS "MLIC_FAST_ARCHITECTURES=\"${names}\""
)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

list(JOIN MLIC_FAST_WARNINGS "," host_warnings)
target_compile_options(_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:${MLIC_FAST_WARNINGS}>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${host_warnings};-Xptxas=-warn-spills,-warn-lmem-usage>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${MLIC_FAST_WERROR}>>:-Werror=all-warnings>"
)
# torch loads a CUDA runtime of its own, perhaps of another version. The two must not be mixed up.
target_link_options(_cuda PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>")
