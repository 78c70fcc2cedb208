//! Shrinking a node under the Fair Scheduler, which must never find it overfull.
//!
//! That scheduler marks the containers of an overfull node for preemption, whatever the timeout, and
//! its ResourceManager exits if one's application has just ended. It tests only memory for that, but
//! it places containers by vcores too. A node is therefore first closed by its vcores, and its memory
//! then follows its usage down.

use crate::yarn::YarnAmount;

pub struct Node {
    pub total: YarnAmount,
    pub used_mib: u64,
    /// The usage was listed after the last resize.
    pub is_listed: bool,
}

/// The next size on the way to `wanted`. It is the present one while the usage must be waited for.
pub fn next_size(node: Node, wanted: YarnAmount, closed_vcores: u64) -> YarnAmount {
    let Node { total, used_mib, is_listed } = node;
    let closed = |mib| YarnAmount { mib, vcores: closed_vcores };
    if wanted.mib >= total.mib.max(used_mib) {
        wanted
    } else if total.vcores != closed_vcores {
        closed(total.mib.max(used_mib))
    } else if !is_listed {
        total
    } else if wanted.mib < used_mib {
        closed(used_mib)
    } else {
        wanted
    }
}
