// Compiled once per instruction set, with ISA defined as its name.
#include "attention.h"
#include "codebook_blocks.h"
#include "kv_writing.h"
#include "product.h"
#include "quantise.h"
#include "recurrence.h"
#include "rows.h"

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

namespace specrouter::isa {

extern constinit const Kernels ISA{NAME_OF(ISA), layout, quantise, expand,      encode,
                                   multiply,     attend, merge,    store,       hadamard,
                                   normalise,    rotate, gate,     soft_cap,    halve,
                                   convolve,     recur,  combine,  dot_product, read};

}  // namespace specrouter::isa
