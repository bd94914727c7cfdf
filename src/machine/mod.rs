//! What we know about a machine, and how we came to know it.
//!
//! An authorizer turns a proof into [`Facts`]. No later step knows about any particular cloud.

mod catalog;
mod facts;
mod host_name;
mod provenance;
mod schema;
mod verifier;
mod voucher;

pub use self::catalog::Catalog;
pub use self::facts::{
    APPROVED_NAME, Approval, CONTROL_PLANE_LABELS, Facts, NodeState, Presence, ProvenFacts, StoredMachine,
    marks_control_plane,
};
pub use self::host_name::HostName;
pub use self::provenance::{Authorizer, IdentifiedMachine, Machine, Proved, Recalled, Simulated};
pub use self::schema::{FactSchema, Key};
pub use self::verifier::{Diagnosis, Evidence, Inventory, NODEUP_FORMAT, RuleValues, TlsClient, Verifier};
pub use self::voucher::{Provisioner, Voucher, Vouchers};
