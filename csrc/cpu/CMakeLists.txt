# mlic_fast._cpu: every op is compiled once per instruction set, and one is chosen at run time.

find_package(OpenMP COMPONENTS CXX)
pybind11_add_module(_cpu NO_EXTRAS module.cpp)
target_compile_options(_cpu PRIVATE ${MLIC_FAST_WARNINGS} -O1)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()

set(ops aggregate.cpp asymmetric_loss.cpp attention_scores.cpp graph_attention.cpp interaction.cpp
  interaction_linear.cpp peak_scores.cpp peak_scores_backward.cpp reweight_adjacency.cpp)
set(transformer transformer/network.cpp)
# Its integers are views of memory that other steps use as floats.
set_source_files_properties(${transformer} PROPERTIES COMPILE_OPTIONS -fno-strict-aliasing)

function(add_variant name lanes sources)
  add_library(cpu_${name} OBJECT ${sources})
  target_compile_definitions(cpu_${name} PRIVATE MLIC_VARIANT=${name} MLIC_LANES=${lanes})
  # Contraction gives fused multiply-adds. Nothing else departs from IEEE arithmetic.
  target_compile_options(cpu_${name} PRIVATE
    ${MLIC_FAST_WARNINGS} -Wno-psabi -ffp-contract=fast -fno-math-errno ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(cpu_${name} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  target_sources(_cpu PRIVATE $<TARGET_OBJECTS:cpu_${name}>)
endfunction()

# Narrowest first: of an inline function that the variants share, the linker keeps the first copy.
include(CheckCXXCompilerFlag)
add_variant(baseline 4 "${ops};${transformer}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_variant(avx2 8 "${ops};${transformer}" ${avx2} -mtune=skylake)
  check_cxx_compiler_flag(-mavxvnni MLIC_HAS_AVX_VNNI)
  if(MLIC_HAS_AVX_VNNI)
    add_variant(avx_vnni 8 ${transformer} ${avx2} -mavxvnni -mtune=skylake -DMLIC_VNNI)
    target_compile_definitions(_cpu PRIVATE MLIC_HAS_AVX_VNNI)
  endif()
  add_variant(avx512 16 "${ops};${transformer}" ${avx512})
  add_variant(avx512_vnni 16 ${transformer} ${avx512} -mavx512vnni -DMLIC_VNNI)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_variant(dotprod 4 ${transformer} -march=armv8.2-a+dotprod)
  target_compile_definitions(_cpu PRIVATE MLIC_HAS_DOTPROD)
endif()
