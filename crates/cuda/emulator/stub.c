// Stands in for the libraries that must not be chosen: the toolkit's stubs, and those that are too new for the driver.

#include <stdlib.h>

__attribute__((constructor)) static void refuse(void) { abort(); }
