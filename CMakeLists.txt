cmake_minimum_required(VERSION 3.18)
project(specrouter LANGUAGES NONE)

option(SPECROUTER_WERROR "Treat compiler warnings as errors" OFF)
option(SPECROUTER_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

# Data stays at the top of the repository and goes inside the package in a wheel.
install(DIRECTORY chains profiles DESTINATION specrouter)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles("#include <bit>\n#include <sys/mman.h>
    int main() { return std::bit_cast<int>(0.0f) * __builtin_expect(0, 0); }" can_compile)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
endif()
if(NOT can_compile OR NOT Python_FOUND)
  if(SPECROUTER_WERROR OR SKBUILD_SABI_VERSION)
    message(FATAL_ERROR "The native back end needs a C++20 compiler and Python's headers.")
  endif()
  message(WARNING "No C++20 compiler, or no Python headers: every model will run on torch.")
  return()
endif()

find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(source specrouter/backends/native/csrc)
# Contraction is off so that the compiler cannot round one tile shape differently from another.
set(flags -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra $<$<BOOL:${SPECROUTER_WERROR}>:-Werror>)
if(SPECROUTER_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  list(APPEND flags -O1 ${sanitizers})
endif()

# A wheel for other machines is built with wheel.py-api=cp311. nanobind has the stable ABI on Python
# 3.11 only in its split mode, where the package nanobind-backend holds what each Python needs.
if(SKBUILD_SABI_VERSION)
  set(split_mode BACKEND_MODULE nanobind_backend)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    set(old_linux -include ${CMAKE_CURRENT_SOURCE_DIR}/${source}/old_linux.h)
  endif()
endif()

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${split_mode}
  ${source}/arena.cpp ${source}/bindings.cpp ${source}/cpu.cpp ${source}/logits.cpp
  ${source}/matrix.cpp ${source}/model.cpp ${source}/pass.cpp ${source}/piecewise.cpp
  ${source}/repack.cpp ${source}/threads.cpp
  ${source}/parts/attention_plan.cpp ${source}/parts/delta_net.cpp ${source}/parts/experts.cpp
  ${source}/parts/mamba2.cpp ${source}/parts/mlp.cpp ${source}/parts/replay.cpp
  ${source}/parts/self_attention.cpp ${source}/parts/short_convolution.cpp)
target_compile_options(_core PRIVATE ${flags} ${old_linux})
target_link_libraries(_core PRIVATE Threads::Threads)
target_link_options(_core PRIVATE ${sanitizers})

# One kernel source, built once per instruction set. cpu.cpp chooses among them at run time.
function(add_kernels isa)
  add_library(${isa} OBJECT ${source}/kernels/table.cpp)
  target_compile_definitions(${isa} PRIVATE ISA=${isa})
  target_compile_options(${isa} PRIVATE ${flags} ${ARGN})
  target_link_libraries(_core PRIVATE ${isa})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${avx2})
  add_kernels(avx512_bw ${avx512})
  add_kernels(avx512 ${avx512} -mavx512vnni)
  add_kernels(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni knows_avx_vnni)
  if(knows_avx_vnni)
    add_kernels(avx_vnni ${avx2} -mavxvnni)
    target_compile_definitions(_core PRIVATE HAS_AVX_VNNI_KERNELS)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_kernels(neon_dot -march=armv8.2-a+dotprod)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "arm64" AND APPLE)
  add_kernels(neon_dot)  # The compiler's baseline there is the M1, which has the instruction.
endif()

install(TARGETS _core LIBRARY DESTINATION specrouter/backends/native)
