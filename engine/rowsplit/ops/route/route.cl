// choose.cl as a kernel of its own. A work-group has a token.

KERNEL route(ROUTE_ARGUMENTS, __global const int *counts, int count_at) {
  LOCAL_ARRAY ranking ranked;
  const int tokens = counts[count_at];
  launch_next();
  await_previous();
  if (group_id(0) >= tokens) return;
  rank_experts(&ranked, group_id(0), ROUTE);
  store_routing(&ranked, group_id(0), ROUTE);
  group_barrier();  // Without it, PoCL 3 runs the last loop for work-items that are past its end.
}
