//! Why a request was not admitted, and what the caller should do next.

/// The three answers to a request that is not admitted, by what the caller should do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Malformed,
    Deny,
    Retry,
}

impl Outcome {
    /// Classifies an HTTP status. Clients go by the status, so that they also handle reasons that they do not know.
    pub fn of_status(status: u16) -> Self {
        match status {
            400 | 404 | 405 | 413 => Self::Malformed,
            403 => Self::Deny,
            _ => Self::Retry,
        }
    }
}

macro_rules! reasons {
    ($($variant:ident = $status:literal $name:literal,)*) => {
        /// Why a request was not admitted. The names and statuses are stable.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason {
            $($variant,)*
        }

        impl Reason {
            /// `None` for a reason that only a newer server knows.
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        #[cfg(feature = "server")]
        impl Reason {
            #[cfg(test)]
            const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            pub fn status(self) -> u16 {
                match self {
                    $(Self::$variant => $status,)*
                }
            }

            pub fn outcome(self) -> Outcome {
                Outcome::of_status(self.status())
            }
        }
    };
}

reasons! {
    MalformedRequest = 400 "malformed-request",
    NotFound = 404 "not-found",
    MethodNotAllowed = 405 "method-not-allowed",
    TooLarge = 413 "too-large",
    UntrustedClient = 403 "untrusted-client",
    InvalidProof = 403 "invalid-proof",
    MachineGone = 403 "machine-gone",
    NoRuleMatched = 403 "no-rule-matched",
    DeniedByRule = 403 "denied-by-rule",
    WrongSourceAddress = 403 "wrong-source-address",
    CredentialNotAllowed = 403 "credential-not-allowed",
    NameNotAllowed = 403 "name-not-allowed",
    JoinWindowClosed = 403 "join-window-closed",
    AlreadyJoined = 403 "already-joined",
    AlreadyRegistered = 403 "already-registered",
    Revoked = 403 "revoked",
    SecretVoided = 403 "secret-voided",
    NotAdopted = 403 "not-adopted",
    ApprovalRejected = 403 "approval-rejected",
    RequestTimeout = 408 "request-timeout",
    NameInUse = 409 "name-in-use",
    CsrMismatch = 409 "csr-mismatch",
    Challenge = 409 "challenge",
    RateLimited = 429 "rate-limited",
    ClockSkew = 503 "clock-skew",
    MissingRegionCertificate = 503 "missing-region-certificate",
    MachineNotReady = 503 "machine-not-ready",
    NotVouched = 503 "not-vouched",
    ApprovalPending = 503 "approval-pending",
    CloudUnavailable = 503 "cloud-unavailable",
    ProvisionerUnavailable = 503 "provisioner-unavailable",
    PluginUnavailable = 503 "plugin-unavailable",
    LedgerUnavailable = 503 "ledger-unavailable",
    SignerUnavailable = 503 "signer-unavailable",
    PolicyError = 503 "policy-error",
    TokensUnsafe = 503 "tokens-unsafe",
    ServerError = 503 "server-error",
}

#[cfg(all(test, feature = "server"))]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_reason_with_its_status() {
        let manual = include_str!("../../docs/reference/protocol.md");
        for reason in Reason::ALL {
            let row = format!("| {} | `{}` |", reason.status(), reason.as_str());
            assert!(manual.contains(&row), "docs/reference/protocol.md lacks {row}");
        }
    }
}
