//! Turns the list of signers into the config's `signer` block.

/// Each module must have a `Settings` type that implements `SignerSettings`.
macro_rules! signers {
    ($($name:literal => $module:ident if $feature:literal,)*) => {
        /// The `signer` block of the config file. It names exactly one signer.
        #[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        #[schemars(rename = "SignerSettings")]
        pub struct Settings {
            $(
                #[cfg(feature = $feature)]
                #[serde(rename = $name)]
                $module: Option<$module::Settings>,
            )*
        }

        impl Settings {
            pub fn selected(&self) -> anyhow::Result<signer::SelectedSigner<'_>> {
                let all = [$(
                    #[cfg(feature = $feature)]
                    ($name, self.$module.as_ref().map(|settings| settings as &dyn signer::SignerSettings)),
                )*];
                signer::SelectedSigner::among(&all)
            }
        }
    };
}

pub(super) use signers;
