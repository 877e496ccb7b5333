// Constants, addresses and atomic operations for `probes.s`.
//
// Arm may reorder any two accesses to memory. So each atomic operation here has a releasing store, which comes after
// all earlier accesses, and then a barrier, which comes before all later ones. That is a full barrier, as Linux makes
// its own, and equals a locked instruction on x86-64. The recorder's accesses are sequentially consistent.
// Exclusive accesses are used, because the first Arm processors have no other atomic instructions.

.macro CONSTANT register, value
    movz \register, #(\value) & 0xffff
.irp shift, 16, 32, 48
.if (\value) >> \shift & 0xffff
    movk \register, #(\value) >> \shift & 0xffff, lsl #\shift
.endif
.endr
.endm

// For offsets of up to 24 bits.
.macro AT register, base, offset
.if (\offset) >> 12
    add \register, \base, #(\offset) >> 12, lsl #12
.if (\offset) & 0xfff
    add \register, \register, #(\offset) & 0xfff
.endif
.else
    add \register, \base, #\offset
.endif
.endm

// `width` is w or x, and `suffix` is b for a byte. x16 = the sum. Changes x17.
.macro ATOMIC_ADD width, at, amount, suffix
90: ldxr\suffix \width\()16, [\at]
    add \width\()16, \width\()16, \amount
    stlxr\suffix w17, \width\()16, [\at]
    cbnz w17, 90b
    dmb ish
.endm

// Goes to `otherwise`, with no barrier, if the word is not as expected. Changes x16 and x17.
.macro EXCHANGE_IF width, at, expected, new, otherwise
90: ldxr \width\()16, [\at]
    cmp \width\()16, \expected
    b.ne \otherwise
    stlxr w17, \new, [\at]
    cbnz w17, 90b
    dmb ish
.endm
