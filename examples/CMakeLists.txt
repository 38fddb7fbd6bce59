# Builds the C and C++ examples against an installed libfastopt:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=<prefix> && cmake --build build/examples
cmake_minimum_required(VERSION 3.19)
project(fastopt_examples C CXX)

find_package(fastopt 1 REQUIRED)

add_executable(train train.c)
target_link_libraries(train PRIVATE fastopt::fastopt m)

add_executable(threads threads.cpp)
target_compile_features(threads PRIVATE cxx_std_17)
target_link_libraries(threads PRIVATE fastopt::fastopt_static Threads::Threads)
