//! Turns the list of authorizers into the client's table of provers, `init`'s table, and the config's `authorizers` block.

/// Each module must have a `PROVER` and, with its feature, a `SETUP`, a `Settings` type and a `schema` function.
macro_rules! authorizers {
    ($($name:literal => $module:ident if $feature:literal,)*) => {
        pub const PROVERS: &[(&str, prover::ProverEntry)] = &[$(($name, $module::PROVER),)*];

        #[cfg(feature = "server")]
        pub const SETUPS: &[(&str, setup::Setup)] = &[$(#[cfg(feature = $feature)] ($name, $module::SETUP),)*];

        /// The `authorizers` block of the config file. An authorizer is on if it is there.
        #[cfg(feature = "server")]
        #[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct Settings {
            $(
                #[cfg(feature = $feature)]
                #[serde(rename = $name)]
                $module: Option<$module::Settings>,
            )*
        }

        #[cfg(feature = "server")]
        impl Settings {
            /// The authorizers that are on.
            pub fn enabled(&self) -> enabled::EnabledAuthorizers<'_> {
                let all = [$(
                    #[cfg(feature = $feature)]
                    self.$module.as_ref().map(|settings| enabled::Entry::new($name, $module::schema, settings)),
                )*];
                enabled::EnabledAuthorizers(all.into_iter().flatten().collect())
            }
        }

        /// Every authorizer of this build, whether or not it is on.
        #[cfg(feature = "server")]
        pub fn whole_catalog() -> crate::machine::Catalog {
            crate::machine::Catalog(vec![$(
                #[cfg(feature = $feature)]
                ($name, $module::schema().into()),
            )*])
        }
    };
}

pub(super) use authorizers;
