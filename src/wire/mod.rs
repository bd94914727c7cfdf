//! The requests, replies and names that the client and the server share. `docs/reference/protocol.md` describes them.

mod fingerprint;
pub mod kubeconfig;
mod kubelet;
mod messages;
mod names;
mod reason;
#[cfg(feature = "server")]
mod refusal;
mod secret;
mod url;

pub use self::fingerprint::Fingerprint;
pub use self::kubelet::Kubelet;
pub use self::messages::{
    BIND_PATH, BindReply, CAS_PATH, CLIENT_SIGNER, CaReply, CaReport, Challenge, CredentialKind, ExpectedCsr,
    INFO_PATH, Info, JOIN_PATH, JoinReply, JoinRequest, KUBELET_FAILURE_PATH, KUBELET_PATH, KubeletFailure,
    LONGEST_WAIT, Problem, SERVING_SIGNER,
};
pub use self::names::{NodeName, ProviderId};
pub use self::reason::{Outcome, Reason};
pub use self::secret::{JoinSecret, Secret};
pub use self::url::HttpsUrl;
#[cfg(feature = "server")]
pub use self::{kubelet::Taint, messages::DOWNLOAD_PATH, refusal::Refusal, url::is_loopback};
