# find_package(fastopt) gives fastopt::fastopt (shared) and fastopt::fastopt_static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/fastopt-targets.cmake)
