//! What `init` needs to know about `aws-sts`.

use crate::authorizers::aws::setup::{Aws, check_rule};
use crate::authorizers::setup::{Additions, Choices, Setup};

pub const SETUP: Setup =
    Setup { usual_for: Some("aws"), check: check_rule, additions, cloud: Some(&Aws), ..Setup::PLAIN };

/// If the rule names roles other than AWS's identity role, the node must sign with its instance profile's.
fn additions(Choices { rule, .. }: &Choices<'_>) -> Additions {
    let needs_profile = rule.has("role") && !rule.all("role").iter().any(|role| role.starts_with("aws:"));
    Additions {
        node_join_flags: needs_profile.then(|| "--aws-role instance-profile".to_owned()),
        ..Additions::default()
    }
}
