//! Drives [`apply`] with random sequences of events for one name, and checks the product's promises after each.
//!
//! The model knows only who should own the name and which credentials should work. A failing sequence is shrunk.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestRunner};

use super::entries::{Action, CertificateEntry, Change, Details, TokenEntry};
use super::event::{Effect, Event, Issuance, Join, Lineage, NodeSummary, Rejection, Release, TokenUse};
use super::name::{NameState, OwnerSecret};
use super::standing::Standing;
use super::stored::Spec;
use super::transition::apply;
use crate::machine::Presence;
use crate::wire::JoinSecret;

const CERTIFICATE_LIFETIME: SignedDuration = SignedDuration::from_hours(100);
const TOKEN_LIFETIME: SignedDuration = SignedDuration::from_mins(5);
const RELEASE_WINDOW: SignedDuration = SignedDuration::from_hours(1);

/// A `u8` that names a token, a certificate or an export counts back from the latest one.
#[derive(Clone, Debug)]
enum Step {
    Join {
        machine: u8,
        secret: Option<u8>,
        wants_token: bool,
        is_in_window: bool,
        node: Node,
    },
    UseToken {
        token: u8,
        key: u8,
    },
    Renew {
        certificate: u8,
    },
    Bind {
        certificate: u8,
        secret: u8,
    },
    Observe(Presence),
    AcceptAbsence {
        by_admin: bool,
    },
    Revoke,
    Release {
        cut_off: bool,
        vacate: bool,
        has_window: bool,
    },
    Adopt {
        machine: u8,
    },
    Withdraw,
    Export,
    /// An old export is imported into the present ledger.
    Import {
        export: u8,
    },
    /// The ledger goes back to an old export, and an export of the present is imported into it.
    Restore {
        export: u8,
    },
    CleanTokens,
    Collect,
    Wait {
        minutes: i64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Node {
    None,
    /// A worker's, with no provider ID.
    Stale,
    ControlPlane,
}

#[derive(Clone, Copy, PartialEq)]
enum Secret {
    Bound(u8),
    /// The owner has no secret, and its latest join gave a token or, if this is true, certificates.
    Repeatable(bool),
    Unbound,
}

#[derive(Clone, Copy)]
struct Owner {
    machine: u8,
    secret: Secret,
    is_absent: bool,
    is_gone: bool,
}

struct Certificate {
    entry: CertificateEntry,
    /// The era in which it was issued. A new owner or secret starts a new era, and older credentials must never work.
    era: u32,
    /// An adopted node's first certificate was never shown to the ledger.
    is_unseen: bool,
}

struct Token {
    entry: TokenEntry,
    key: Option<u8>,
    is_ended: bool,
}

#[derive(Default)]
struct Model {
    state: Option<NameState>,
    now: Timestamp,
    has_cloud: bool,
    owner: Option<Owner>,
    has_had_owner: bool,
    era: u32,
    is_revoked: bool,
    released_until: Option<Timestamp>,
    voided: BTreeSet<(u8, u8)>,
    certificates: Vec<Certificate>,
    tokens: Vec<Token>,
    exports: Vec<NameState>,
}

type Checked = Result<(), TestCaseError>;

#[test]
fn the_promises_hold_after_every_event() {
    let config = Config { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let lives = (any::<bool>(), prop::collection::vec(step(), 1..30));
    let outcome = TestRunner::new(config).run(&lives, |(has_cloud, steps)| {
        let mut model = Model { has_cloud, ..Model::default() };
        for step in steps {
            model.now += SignedDuration::from_secs(1);
            model.take(&step)?;
            model.check()?;
        }
        Ok(())
    });
    outcome.unwrap();
}

fn step() -> impl Strategy<Value = Step> {
    let node = prop::sample::select(vec![Node::None, Node::None, Node::None, Node::Stale, Node::ControlPlane]);
    let join = (0..2u8, prop::option::weighted(0.8, 0..2u8), any::<bool>(), prop::bool::weighted(0.8), node);
    prop_oneof![
        8 => join.prop_map(|(machine, secret, wants_token, is_in_window, node)| {
            Step::Join { machine, secret, wants_token, is_in_window, node }
        }),
        4 => (0..2u8, 0..2u8).prop_map(|(token, key)| Step::UseToken { token, key }),
        2 => (0..3u8).prop_map(|certificate| Step::Renew { certificate }),
        2 => (0..2u8, 0..2u8).prop_map(|(certificate, secret)| Step::Bind { certificate, secret }),
        3 => prop::sample::select(vec![Presence::Present, Presence::Absent, Presence::Gone]).prop_map(Step::Observe),
        2 => any::<bool>().prop_map(|by_admin| Step::AcceptAbsence { by_admin }),
        3 => (any::<(bool, bool)>(), prop::bool::weighted(0.8)).prop_map(|((cut_off, vacate), has_window)| {
            Step::Release { cut_off, vacate, has_window }
        }),
        1 => (0..2u8).prop_map(|machine| Step::Adopt { machine }),
        2 => (0..3u8).prop_map(|export| Step::Import { export }),
        2 => (0..3u8).prop_map(|export| Step::Restore { export }),
        2 => prop::sample::select(vec![10, 90, 7000]).prop_map(|minutes| Step::Wait { minutes }),
        6 => prop::sample::select(vec![Step::Revoke, Step::Withdraw, Step::Export, Step::Export, Step::CleanTokens, Step::Collect]),
    ]
}

impl Model {
    fn take(&mut self, step: &Step) -> Checked {
        match *step {
            Step::Join { machine, secret, wants_token, is_in_window, node } => {
                return self.join(machine, secret, wants_token, is_in_window, node);
            }
            Step::UseToken { token, key } => return self.use_token(token, key),
            Step::Renew { certificate } => self.renew(certificate),
            Step::Bind { certificate, secret } => return self.bind(certificate, secret),
            Step::Observe(presence) => self.observe(presence),
            Step::AcceptAbsence { by_admin } => self.accept_absence(by_admin),
            Step::Revoke => {
                self.apply(&Event::Revoke(self.change(Action::Revoke))).unwrap();
                self.is_revoked = true;
                self.released_until = None;
                self.end_tokens();
            }
            Step::Release { cut_off, vacate, has_window } => self.release(cut_off, vacate, has_window),
            Step::Adopt { machine } => return self.adopt(machine),
            // A record is withdrawn straight after the write that gave it an owner, before anyone can export it.
            Step::Withdraw if self.owner.is_some() => {
                self.apply(&Event::Withdraw).unwrap();
                self.exports.clear();
                self.set_owner(None);
            }
            Step::Withdraw => {}
            Step::Export => self.exports.extend(self.state.clone()),
            Step::Import { export } => {
                self.exports.iter().nth_back(export.into()).cloned().into_iter().for_each(|old| self.import(old))
            }
            Step::Restore { export } => self.restore(export),
            Step::CleanTokens => {
                let ids = self.tokens.iter().filter(|it| it.entry.expires_at < self.now).map(|it| it.entry.id.clone());
                let _ = self.apply(&Event::ForgetTokens(ids.collect()));
            }
            Step::Collect => return self.collect(),
            Step::Wait { minutes } => self.now += SignedDuration::from_mins(minutes),
        }
        Ok(())
    }

    fn check(&self) -> Checked {
        let state = self.state.clone().unwrap_or_default();
        prop_assert_eq!(state.machine().map(str::to_owned), self.owner.map(|owner| owner.machine.to_string()));
        prop_assert_eq!(state.is_absent(), self.owner.is_some_and(|owner| owner.is_absent && !owner.is_gone));
        for certificate in self.certificates.iter().filter(|it| it.entry.expires_at > self.now) {
            let is_denied = Standing::of(&state).denial(Some(&certificate.entry.sha256), self.now).is_some();
            if self.should_work(certificate) {
                // An unseen certificate cannot be told from an earlier owner's, and `adopt` says so.
                prop_assert!(!is_denied || (certificate.is_unseen && self.era > 1), "the owner is locked out");
            } else {
                prop_assert!(is_denied, "a certificate works that should not");
            }
            // Anyone who holds a certificate can give it another fingerprint.
            if certificate.era != self.era {
                prop_assert!(Standing::of(&state).denial(Some("altered"), self.now).is_some(), "an altered copy works");
            }
        }
        let json = serde_json::to_string(&Spec { state: state.clone(), owned_since_generation: None }).unwrap();
        prop_assert_eq!(serde_json::from_str::<Spec>(&json).unwrap().state, state);
        Ok(())
    }

    fn join(&mut self, machine: u8, secret: Option<u8>, wants_token: bool, is_in_window: bool, node: Node) -> Checked {
        let is_released = self.released_until.is_some_and(|until| self.now < until);
        let own = self.owner.filter(|owner| owner.machine == machine);
        let has_secret = own.zip(secret).is_some_and(|(owner, secret)| owner.secret == Secret::Bound(secret));
        let is_relayed = secret.is_none() && !wants_token;
        let may_repeat = if is_relayed { node == Node::None } else { is_in_window };
        let is_allowed = match own {
            _ if self.is_revoked || secret.is_some_and(|secret| self.voided.contains(&(machine, secret))) => false,
            Some(owner) => has_secret || is_released || (owner.secret == Secret::Repeatable(is_relayed) && may_repeat),
            None => {
                let is_free = self.owner.is_none_or(|owner| owner.is_gone || (!self.has_cloud && is_released));
                let is_clear = node == Node::None || (node == Node::Stale && self.has_had_owner);
                is_free && is_clear && (is_in_window || is_released)
            }
        };

        let entry = self.new_certificate();
        let id = format!("token-{}", self.tokens.len());
        let token = TokenEntry { id, expires_at: self.now + TOKEN_LIFETIME, ..TokenEntry::default() };
        let summary = NodeSummary {
            has_had_kubelet: true,
            is_control_plane: node == Node::ControlPlane,
            ..NodeSummary::default()
        };
        let outcome = self.apply(&Event::Join(Join {
            machine: machine.to_string(),
            details: self.details(machine),
            secret: secret.map(join_secret),
            is_within_join_window: is_in_window,
            allows_new_secret_after_restart: false,
            allows_new_secret_after_reinstall: false,
            issuance: if wants_token {
                Issuance::Token(token.clone())
            } else {
                Issuance::Certificates(vec![entry.clone()])
            },
            lifetime: Duration::from_hours(1),
            node: (node != Node::None).then_some(summary),
            may_delete_stale_node: true,
        }));
        prop_assert_eq!(outcome.is_ok(), is_allowed, "{:?}", outcome);
        let Ok(effects) = outcome else { return Ok(()) };
        prop_assert_eq!(effects.contains(&Effect::DeleteNode { uid: None }), own.is_none() && node == Node::Stale);

        let secret = secret.map_or(Secret::Repeatable(is_relayed), Secret::Bound);
        let owner = Owner { machine, secret, is_absent: false, is_gone: false };
        let is_relayed_repeat = is_relayed && own.is_some_and(|owner| !matches!(owner.secret, Secret::Bound(_)));
        if !has_secret && !is_relayed_repeat {
            self.set_owner(Some(owner));
        }
        self.owner = Some(owner);
        self.released_until = None;
        self.end_tokens();
        if wants_token {
            self.tokens.push(Token { entry: token, key: None, is_ended: false });
        } else {
            self.certificates.push(Certificate { entry, era: self.era, is_unseen: false });
        }
        Ok(())
    }

    fn use_token(&mut self, back: u8, key: u8) -> Checked {
        let Some(index) = self.tokens.len().checked_sub(1 + usize::from(back)) else { return Ok(()) };
        let token = &self.tokens[index];
        let is_expired = token.entry.expires_at < self.now;
        let is_allowed = !token.is_ended && token.key.is_none_or(|pinned| pinned == key);
        // The API server no longer authenticates an expired token, so it cannot ask again.
        if is_expired && token.key.is_some() {
            return Ok(());
        }
        let key_sha256 = format!("key-{index}-{key}");
        let request = TokenUse {
            id: token.entry.id.clone(),
            key_sha256: key_sha256.clone(),
            filed_at: self.now,
            heartbeat: None,
        };
        let entry = self.new_certificate();
        let signed = |lineage| Event::AddCertificates { entries: vec![entry.clone()], lineage, issuer: None };
        // We sign for one key, in one change. For the other, the token is pinned and the controller manager signs.
        let outcome = match key {
            0 => self.apply(&signed(Lineage::Token(request))),
            _ => self
                .apply(&Event::UseToken(request))
                .inspect(|_| _ = self.apply(&signed(Lineage::Key(key_sha256))).unwrap()),
        };
        prop_assert_eq!(outcome.is_ok(), is_allowed && !is_expired, "{:?}", outcome);
        if outcome.is_ok() {
            self.tokens[index].key = Some(key);
            self.add_certificate(entry, self.era);
        }
        Ok(())
    }

    /// The stock binding renews any certificate that is still valid, whoever holds it.
    fn renew(&mut self, back: u8) {
        let Some(parent) = self.valid_certificate(back) else { return };
        let era = parent.era;
        let lineage = Lineage::Renewal(parent.entry.sha256.clone());
        let entry = self.new_certificate();
        if self.apply(&Event::AddCertificates { entries: vec![entry.clone()], lineage, issuer: None }).is_ok() {
            self.add_certificate(entry, era);
        }
    }

    fn bind(&mut self, back: u8, secret: u8) -> Checked {
        let Some(certificate) = self.valid_certificate(back) else { return Ok(()) };
        let may_be_mistaken = certificate.is_unseen && self.era > 1;
        let is_allowed = self.should_work(certificate)
            && self.owner.is_some_and(|owner| match owner.secret {
                Secret::Bound(bound) => bound == secret,
                Secret::Repeatable(_) | Secret::Unbound => !self.voided.contains(&(owner.machine, secret)),
            });
        let outcome = self.apply(&Event::Bind { secret: join_secret(secret), certificate: certificate.entry.clone() });
        prop_assert!(outcome.is_ok() == is_allowed || (is_allowed && may_be_mistaken), "{:?}", outcome);
        if let Some(owner) = self.owner.as_mut().filter(|_| outcome.is_ok()) {
            owner.secret = Secret::Bound(secret);
        }
        Ok(())
    }

    fn observe(&mut self, presence: Presence) {
        let version = self.state.as_ref().and_then(|state| Some(state.owner()?.version()));
        let Some((version, owner)) = version.zip(self.owner.as_mut()).filter(|_| self.has_cloud) else { return };
        owner.is_absent = presence == Presence::Absent;
        owner.is_gone = presence == Presence::Gone || (owner.is_gone && owner.is_absent);
        if owner.is_gone {
            self.end_tokens();
        }
        self.apply(&Event::Observe { owner: version, presence }).unwrap();
    }

    fn accept_absence(&mut self, by_admin: bool) {
        let Some(owner) = self.state.as_ref().and_then(NameState::owner) else { return };
        let accept = Event::AcceptAbsence { owner: owner.version(), since: owner.absent_since().unwrap_or_default() };
        let _ = self.apply(&if by_admin { Event::ConfirmGone(self.change(Action::ConfirmGone)) } else { accept });
        if let Some(owner) = self.owner.as_mut().filter(|owner| owner.is_absent) {
            owner.is_gone = true;
            self.end_tokens();
        }
    }

    fn release(&mut self, cut_off: bool, vacate: bool, has_window: bool) {
        let until = has_window.then(|| self.now + RELEASE_WINDOW);
        self.apply(&Event::Release(Release { until, cut_off, vacate, change: self.change(Action::Release) })).unwrap();
        self.is_revoked = false;
        self.released_until = until;
        if cut_off {
            if let Some(Owner { machine, secret: Secret::Bound(secret), .. }) = self.owner {
                self.voided.insert((machine, secret));
            }
            self.set_owner(self.owner.map(|owner| Owner { secret: Secret::Unbound, ..owner }));
        }
        if vacate {
            self.set_owner(None);
        }
    }

    fn adopt(&mut self, machine: u8) -> Checked {
        let event = Event::Adopt {
            machine: machine.to_string(),
            details: self.details(machine),
            change: Some(self.change(Action::Adopt)),
        };
        let outcome = self.apply(&event);
        prop_assert_eq!(outcome.is_ok(), self.owner.is_none_or(|owner| owner.is_gone));
        if outcome.is_ok() {
            self.set_owner(Some(Owner { machine, secret: Secret::Unbound, is_absent: false, is_gone: false }));
            self.certificates.push(Certificate { entry: self.new_certificate(), era: self.era, is_unseen: true });
        }
        Ok(())
    }

    fn import(&mut self, copy: NameState) {
        // If either copy says that an owner with no secret may not ask again, it may not.
        let owners = || [&copy].into_iter().chain(&self.state).filter_map(NameState::owner);
        if let Some(owner) = self.owner.as_mut()
            && matches!(owner.secret, Secret::Repeatable(_))
            && owners().any(|it| it.secret == OwnerSecret::Unbound && it.machine == owner.machine.to_string())
        {
            owner.secret = Secret::Unbound;
        }
        self.apply(&Event::Import { copy: copy.into(), change: self.change(Action::Import) }).unwrap();
    }

    fn restore(&mut self, back: u8) {
        let Some((old, latest)) = self.exports.iter().nth_back(back.into()).cloned().zip(self.state.clone()) else {
            return;
        };
        // The restored ledger's own tokens have Secrets again, which is the restore's doing and not the import's.
        if old.token().is_some() {
            return;
        }
        self.state = Some(old);
        self.import(latest);
        self.end_tokens();
        // The next round asks the cloud again.
        let is_gone = self.owner.is_some_and(|owner| owner.is_gone);
        self.observe(if is_gone { Presence::Gone } else { Presence::Present });
    }

    fn collect(&mut self) -> Checked {
        if self.apply(&Event::Collect { node: None }) == Ok(vec![Effect::DeleteRecord]) {
            prop_assert!(!self.is_revoked && self.owner.is_none_or(|owner| owner.is_gone));
            *self = Self {
                now: self.now,
                has_cloud: self.has_cloud,
                certificates: std::mem::take(&mut self.certificates),
                era: self.era + 1,
                ..Self::default()
            };
        }
        Ok(())
    }

    fn apply(&mut self, event: &Event) -> Result<Vec<Effect>, Rejection> {
        let transition = apply(self.state.as_ref(), event, self.now)?;
        let effects = transition.effects().to_vec();
        self.state = Some(transition.into_state());
        Ok(effects)
    }

    /// Starts a new era, in which nothing that was issued before may work.
    fn set_owner(&mut self, owner: Option<Owner>) {
        self.has_had_owner |= owner.is_some();
        self.owner = owner;
        self.era += 1;
        self.end_tokens();
    }

    fn add_certificate(&mut self, entry: CertificateEntry, era: u32) {
        self.certificates.push(Certificate { entry, era, is_unseen: false });
        if let Some(owner) =
            self.owner.as_mut().filter(|it| era == self.era && matches!(it.secret, Secret::Repeatable(_)))
        {
            owner.secret = Secret::Unbound;
        }
    }

    fn end_tokens(&mut self) {
        self.tokens.iter_mut().for_each(|token| token.is_ended = true);
    }

    fn should_work(&self, certificate: &Certificate) -> bool {
        certificate.era == self.era && !self.is_revoked && self.owner.is_some_and(|owner| !owner.is_gone)
    }

    fn valid_certificate(&self, back: u8) -> Option<&Certificate> {
        self.certificates.iter().nth_back(back.into()).filter(|it| it.entry.expires_at > self.now)
    }

    fn new_certificate(&self) -> CertificateEntry {
        let sha256 = format!("certificate-{}", self.certificates.len());
        CertificateEntry { sha256, expires_at: self.now + CERTIFICATE_LIFETIME, ..CertificateEntry::default() }
    }

    fn details(&self, machine: u8) -> Details {
        Details { provider_id: self.has_cloud.then(|| format!("cloud:{machine}")), ..Details::default() }
    }

    fn change(&self, action: Action) -> Change {
        Change { at: self.now, action, ..Change::default() }
    }
}

fn join_secret(number: u8) -> JoinSecret {
    format!("the-join-secret-{number}").parse().unwrap()
}
