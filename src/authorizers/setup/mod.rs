//! What an authorizer gives `init`, which therefore knows no authorizer by name.

mod entry;
mod rule_draft;
mod terraform;

pub use self::entry::{Additions, Choices, CloudSetup, ControlPlane, DeviceCaFlag, Setup};
pub use self::rule_draft::{RuleDraft, label, last_part};
pub(crate) use self::terraform::bundled_files;
pub use self::terraform::{ModuleCall, hcl};
