//! The admin's rules: whether a machine may join, and under what name. Nothing here does I/O or reads a clock.

mod assessment;
mod cost;
mod explain;
mod expression;
mod kubelet;
mod kubelet_fields;
mod labels_and_taints;
mod matcher;
mod mentions;
mod reserved;
mod rule;
mod rules;
mod search;
mod selector;
mod variables;

pub use self::assessment::{Assessment, LONGEST_NEW_NAME};
pub use self::kubelet::{KubeletSettings, check as check_label, check_taint, defaults as kubelet_defaults};
pub use self::labels_and_taints::{Labels, Taints};
pub use self::matcher::Check;
pub use self::reserved::ReservedNames;
pub use self::rule::ComputedLabels;
pub use self::rule::RuleSettings;
pub use self::rules::{Policy, Terms};
pub use self::search::RuleMatches;
pub use self::selector::{Condition, Selector};
pub use self::variables::RequestFacts;
