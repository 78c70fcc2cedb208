//! Chooses the gangs that leave when they hold more than is lent.

use crate::scheduler::Amount;

/// A gang that holds quota. Tenants and nodes are indexes into the lists of an `Excess`.
#[derive(Clone, Debug, Default)]
pub struct Candidate {
    pub tenant: usize,
    pub priority: i32,
    /// What would be lost, in any one unit.
    pub work: u64,
    pub usage: Amount,
    /// None of its pods has a node. Kueue's `waitForPodsReady` deals with one that runs in part.
    pub is_waiting: bool,
    /// The requests of its pods on nodes that have a shortfall.
    pub pods: Vec<(usize, Amount)>,
}

/// What is held beyond what is lent.
pub struct Excess {
    pub fleet: Amount,
    /// What each tenant holds beyond its share.
    pub tenants: Vec<Amount>,
    pub nodes: Vec<Amount>,
}

impl Excess {
    /// A gang that runs only on nodes with enough capacity would leave those idle, and help no other.
    fn is_eased_by(&self, gang: &Candidate) -> bool {
        let eases = |amount: Amount| !amount.min(self.fleet).is_zero();
        gang.is_waiting && eases(gang.usage)
            || gang.pods.iter().any(|&(node, requests)| eases(requests.min(self.nodes[node])))
    }

    fn remove(&mut self, gang: &Candidate) {
        self.fleet = self.fleet.minus(gang.usage);
        self.tenants[gang.tenant] = self.tenants[gang.tenant].minus(gang.usage);
        for &(node, requests) in &gang.pods {
            self.nodes[node] = self.nodes[node].minus(requests);
        }
    }
}

/// Returns indexes. Gangs go by lowest priority and then by least work. Those that borrow go first, as
/// Kueue would otherwise preempt one of them to let the victim back in.
pub fn choose(gangs: &[Candidate], mut excess: Excess) -> Vec<usize> {
    let (mut staying, mut chosen) = (Vec::from_iter(0..gangs.len()), Vec::new());
    let wanted = excess.fleet;
    staying.sort_by_key(|&index| (gangs[index].priority, gangs[index].work));
    for must_borrow in [true, false] {
        let leaves = |index: &mut usize| {
            let gang = &gangs[*index];
            let borrows = !excess.tenants[gang.tenant].min(excess.fleet).is_zero();
            let leaves = (borrows || !must_borrow) && excess.is_eased_by(gang);
            if leaves {
                excess.remove(gang);
            }
            leaves
        };
        chosen.extend(staying.extract_if(.., leaves));
    }
    // A large gang may have made the small ones before it needless.
    let mut freed: Amount = chosen.iter().map(|&index| gangs[index].usage).sum();
    for position in (0..chosen.len()).rev() {
        let without = freed.minus(gangs[chosen[position]].usage);
        if without.min(wanted) == freed.min(wanted) {
            chosen.remove(position);
            freed = without;
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpu(cpu_millis: u64) -> Amount {
        Amount { cpu_millis, memory_bytes: 0 }
    }

    /// It holds 10 on node 0.
    fn gang(tenant: usize, priority: i32, work: u64) -> Candidate {
        let (usage, pods) = (cpu(10), vec![(0, cpu(10))]);
        Candidate { tenant, priority, work, usage, is_waiting: false, pods }
    }

    fn excess(fleet: u64, tenants: [u64; 2], node: u64) -> Excess {
        Excess { fleet: cpu(fleet), tenants: tenants.map(cpu).into(), nodes: vec![cpu(node)] }
    }

    #[test]
    fn no_more_leave_than_must_by_priority_and_then_by_least_work() {
        let gangs = [gang(0, 5, 1), gang(0, 0, 90), gang(0, 0, 20), gang(0, 5, 2)];
        assert_eq!(choose(&gangs, excess(21, [21, 0], 40)), [2, 1, 0]);
        assert_eq!(choose(&gangs, excess(0, [21, 0], 40)), [0; 0]);
    }

    #[test]
    fn small_gangs_stay_if_a_large_one_has_to_leave_anyway() {
        let gangs = [gang(0, 0, 1), gang(0, 0, 2), Candidate { usage: cpu(25), ..gang(0, 0, 9) }];
        assert_eq!(choose(&gangs, excess(25, [25, 0], 90)), [2]);
        assert_eq!(choose(&gangs, excess(30, [30, 0], 90)), [0, 2]);
    }

    #[test]
    fn a_borrower_gives_back_only_what_it_has_borrowed() {
        let gangs = [gang(0, 0, 1), gang(1, 9, 1), gang(1, 9, 2)];
        assert_eq!(choose(&gangs, excess(20, [0, 10], 40)), [1, 0]);
    }

    #[test]
    fn a_gang_stays_if_its_nodes_have_room_or_it_holds_none_of_what_is_short() {
        let elsewhere = Candidate { pods: Vec::new(), ..gang(0, 0, 0) };
        let waiting = Candidate { is_waiting: true, priority: 9, ..elsewhere.clone() };
        let gangs = [elsewhere, gang(0, 1, 1), gang(0, 2, 1), waiting];
        assert_eq!(choose(&gangs, excess(30, [30, 0], 5)), [1, 3]);
        let memory = Amount { cpu_millis: 0, memory_bytes: 5 };
        assert_eq!(choose(&gangs, Excess { fleet: memory, ..excess(0, [0, 0], 5) }), [0; 0]);
    }
}
