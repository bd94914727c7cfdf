//! Which step of a rotation comes next, and what stands in its way. `docs/tasks/rotate-ca.md` has the steps.

use std::fmt;

use super::users::{Kind, User};
use crate::cli::output::some_of;

pub struct Progress {
    /// Step 2 is a wait, so it is never the next.
    pub next_step: u8,
    pub obstacles: Vec<String>,
}

impl Progress {
    /// `new` is the CA that is to remain, and `has_others` says whether a replica still hands out another.
    pub fn of(users: &[User], new: &String, has_others: bool) -> Self {
        let lacks_new = |user: &User| !user.cas.is_unknown() && !user.cas.trusts.contains(new);
        let needs_old = |user: &User| user.cas.issuers.iter().any(|id| id != new);
        let has_switched = users.iter().any(|it| it.kind == Kind::ControlPlane && it.cas.issuers.contains(new));
        let next_step = match (has_others, has_switched) {
            (false, _) => 1,
            (true, false) => 3,
            (true, true) => 4,
        };

        let mut obstacles = Vec::new();
        let mut add = |kinds: &[Kind], is_in_the_way: &dyn Fn(&User) -> bool, what: &str, advice: &str| {
            let found = users.iter().filter(|user| kinds.contains(&user.kind) && is_in_the_way(user));
            let names: Vec<String> = found.map(|user| user.name.clone()).collect();
            obstacles.extend(some_of(&names).map(|some| format!("{what} ({}): {some}. {advice}", names.len())));
        };
        let (control_plane, workers) =
            (&[Kind::ControlPlane, Kind::ControlPlaneNode], &[Kind::Node, Kind::StoppedNode]);
        if next_step == 1 {
            add(
                workers,
                &needs_old,
                "Nodes with certificates from a CA that has been dropped",
                "Run `node-join --force` on each.",
            );
            return Self { next_step, obstacles };
        }
        let is_behind = |user: &User| lacks_new(user) || (next_step == 4 && needs_old(user));
        let is_unknown = |user: &User| user.cas.is_unknown();
        let wait =
            "Each follows at its next timer run, within 90 minutes. If one does not, run `node-join --force` on it.";
        add(control_plane, &lacks_new, "Parts of the control plane that do not trust the new CA", "Finish step 1.");
        add(
            &[Kind::ControlPlane],
            &is_unknown,
            "Parts of the control plane that nothing is known of",
            "See `node-authorizer status`.",
        );
        add(&[Kind::Node], &lacks_new, "Nodes that do not trust the new CA", wait);
        if next_step == 4 {
            add(
                control_plane,
                &needs_old,
                "Parts of the control plane with certificates from the old CA",
                "Finish step 3.",
            );
            add(&[Kind::Node], &needs_old, "Nodes with certificates from the old CA", wait);
        }
        add(
            &[Kind::StoppedNode],
            &is_behind,
            "Nodes that are switched off, and would be left behind",
            "Start them, or revoke them.",
        );
        add(workers, &is_unknown, "Nodes that nothing is known of", "Install node-join on them, or replace them.");
        Self { next_step, obstacles }
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = match self.next_step {
            3 => "step 3, signing with the new CA",
            _ => "step 4, dropping the old CA",
        };
        match (self.next_step, self.obstacles.as_slice()) {
            (1, []) => write!(f, "No rotation is under way. docs/tasks/rotate-ca.md shows how to begin one."),
            (1, obstacles) => {
                write!(f, "No rotation is under way, but the last one was not finished.\n  {}", obstacles.join("\n  "))
            }
            (_, []) => write!(f, "It is safe to go on to {step}."),
            (_, obstacles) => write!(f, "It is not safe yet to go on to {step}.\n  {}", obstacles.join("\n  ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Kind::{ControlPlane, ControlPlaneNode, Node, StoppedNode};
    use super::*;
    use crate::pki::CaUse;

    /// The next step, and the start of each obstacle. Each letter is a CA: `o` is the old one, and `n` the new.
    fn progress(has_others: bool, users: &[(Kind, &str, &str)]) -> (u8, Vec<String>) {
        let ids = |letters: &str| letters.chars().map(String::from).collect();
        let user = |&(kind, trusts, issuers): &(Kind, &str, &str)| User {
            name: "a".to_owned(),
            kind,
            cas: CaUse { trusts: ids(trusts), issuers: ids(issuers) },
        };
        let found = Progress::of(&Vec::from_iter(users.iter().map(user)), &"n".to_owned(), has_others);
        (found.next_step, found.obstacles.iter().map(|it| it.split(" (").next().unwrap().to_owned()).collect())
    }

    #[test]
    fn a_step_is_safe_only_when_no_one_would_be_left_behind() {
        let (before, after) = ((ControlPlane, "on", "o"), (ControlPlane, "on", "n"));
        let off = "Nodes that are switched off, and would be left behind";
        for (users, step, obstacle) in [
            ([before, (Node, "on", "o")], 3, None),
            ([before, (StoppedNode, "on", "o")], 3, None),
            ([before, (ControlPlaneNode, "", "")], 3, None),
            ([before, (ControlPlane, "o", "o")], 3, Some("Parts of the control plane that do not trust the new CA")),
            ([before, (ControlPlane, "", "")], 3, Some("Parts of the control plane that nothing is known of")),
            ([before, (Node, "o", "o")], 3, Some("Nodes that do not trust the new CA")),
            ([before, (StoppedNode, "o", "o")], 3, Some(off)),
            ([before, (StoppedNode, "", "")], 3, Some("Nodes that nothing is known of")),
            ([after, before], 4, Some("Parts of the control plane with certificates from the old CA")),
            ([after, (Node, "on", "on")], 4, Some("Nodes with certificates from the old CA")),
            ([after, (StoppedNode, "on", "o")], 4, Some(off)),
            ([after, (Node, "", "")], 4, Some("Nodes that nothing is known of")),
            ([after, (StoppedNode, "on", "n")], 4, None),
        ] {
            assert_eq!(progress(true, &users), (step, Vec::from_iter(obstacle.map(str::to_owned))));
        }
        assert_eq!(progress(false, &[after, (Node, "", ""), (Node, "on", "n")]), (1, vec![]));
        assert_eq!(progress(false, &[after, (StoppedNode, "on", "o")]).1.len(), 1);
    }
}
