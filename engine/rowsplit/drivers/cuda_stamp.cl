// Notes the GPU's clock, in nanoseconds, between the kernels of a profile.

KERNEL stamp(ulong *stamps, int number) { asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(stamps[number])); }
