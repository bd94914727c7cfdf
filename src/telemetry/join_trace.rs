//! What the steps of a join have found out about its machine.

/// It is kept even if the join fails or times out.
#[derive(Default)]
pub struct JoinTrace {
    pub machine: Option<String>,
    /// The names that a rule could have given the machine.
    pub names: Vec<String>,
    /// The proof is valid, and does not by itself fail every rule.
    pub may_be_ours: bool,
    pub approved_by: Option<String>,
    pub rule: Option<String>,
    pub node: Option<String>,
    /// What policy would have said if the shadow rules were real: `allow` and a rule, or a reason.
    pub shadow: Option<String>,
}
