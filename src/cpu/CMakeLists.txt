file(GLOB sources CONFIGURE_DEPENDS *.cpp)
target_sources(tilefold PRIVATE ${sources})
