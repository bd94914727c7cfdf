//! Makes certificates and bootstrap tokens, and hands them out only once the ledger has them.

mod authority;
mod credentials;
mod csr;
mod draft;
mod order;
mod profile;
mod relay;
mod requested;
mod tokens;

pub use self::authority::Authority;
pub use self::credentials::{CredentialRequest, IssuedCredentials, Issuer};
pub use self::csr::Csr;
pub use self::profile::Profile;
pub use self::relay::{Relay, RelayedReply};
pub use self::requested::{ApprovedRequest, SigningError};
pub use self::tokens::TokenSecrets;
