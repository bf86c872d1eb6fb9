# add_cpu_kernels(TARGET) compiles every op into TARGET, once for each instruction set.

include(CheckCXXCompilerFlag)

function(add_variant target name lanes sources)
  add_library(cpu_${name} OBJECT ${sources})
  target_compile_definitions(cpu_${name} PRIVATE MLIC_VARIANT=${name} MLIC_LANES=${lanes})
  # Contraction gives fused multiply-adds. Nothing else departs from IEEE arithmetic.
  target_compile_options(cpu_${name} PRIVATE
    ${MLIC_FAST_WARNINGS} -Wno-psabi -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(cpu_${name} PRIVATE ${threads})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:cpu_${name}>)
endfunction()

function(add_cpu_kernels target)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  string(TOLOWER "${CMAKE_SYSTEM_PROCESSOR}" processor)

  # Only here is the compiler's OpenMP library the one that torch has already loaded.
  if(LINUX AND processor STREQUAL "x86_64" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    find_package(OpenMP COMPONENTS CXX)
  endif()
  if(OpenMP_CXX_FOUND)
    set(threads OpenMP::OpenMP_CXX)
  else()
    find_package(Threads REQUIRED)
    set(threads Threads::Threads)
  endif()
  target_sources(${target} PRIVATE ${here}/team.cpp)
  if(WIN32) # or its mutex crashes under an older C++ runtime, which another package may have loaded
    target_compile_definitions(${target} PRIVATE _DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
  endif()
  target_link_libraries(${target} PRIVATE ${threads})

  set(transformer ${here}/transformer/network.cpp)
  # Its integers are views of memory that other steps use as floats.
  set_source_files_properties(${transformer} PROPERTIES COMPILE_OPTIONS -fno-strict-aliasing)
  set(all aggregate asymmetric_loss attention_scores graph_attention interaction
    interaction_linear peak_scores peak_scores_backward reweight_adjacency)
  list(TRANSFORM all REPLACE ".+" "${here}/\\0.cpp")
  list(APPEND all ${transformer})

  # Narrowest first: of an inline function that the variants share, the linker keeps the first copy.
  add_variant(${target} baseline 4 "${all}")
  if(processor MATCHES "x86_64|amd64")
    set(avx2 -mavx2 -mfma -mf16c)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    add_variant(${target} avx2 8 "${all}" ${avx2} -mtune=skylake)
    check_cxx_compiler_flag(-mavxvnni MLIC_HAS_AVX_VNNI)
    if(MLIC_HAS_AVX_VNNI)
      add_variant(${target} avx_vnni 8 ${transformer} ${avx2} -mavxvnni -mtune=skylake -DMLIC_VNNI)
      target_compile_definitions(${target} PRIVATE MLIC_HAS_AVX_VNNI)
    endif()
    add_variant(${target} avx512 16 "${all}" ${avx512})
    add_variant(${target} avx512_vnni 16 ${transformer} ${avx512} -mavx512vnni -DMLIC_VNNI)
  elseif(processor MATCHES "aarch64|arm64")
    add_variant(${target} dotprod 4 ${transformer} -march=armv8.2-a+dotprod)
    target_compile_definitions(${target} PRIVATE MLIC_HAS_DOTPROD)
  endif()
endfunction()
