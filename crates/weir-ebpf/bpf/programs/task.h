/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* Changes one flow for the agent, which runs this by hand and attaches it nowhere. Only a program
 * can change a flow and the counts in `holdings` together. */
#pragma once

#include "../conntrack/track.h"

SEC("classifier")
int weir_task(struct __sk_buff *skb)
{
	__u64 now = bpf_ktime_get_coarse_ns();
	struct task task;

	if (bpf_skb_load_bytes(skb, 0, &task, sizeof(task)))
		return 0;

	struct flow *flow = bpf_map_lookup_elem(&flows, &task.key);

	if (!flow || (task.action != ACTION_RECOUNT && flow->expires != task.expires))
		return 0;
	if (task.action == ACTION_DELETE)
		ct_delete(&task.key);
	else if (task.action == ACTION_SEVER)
		sever(flow, &task.key, now);
	else if (task.action == ACTION_UNPROTECT)
		unprotect(flow, &task.key);
	else
		recount(flow, &task.key, now);
	return 0;
}
