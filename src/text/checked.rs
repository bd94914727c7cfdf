//! The plumbing of types that check their text in `FromStr`.

/// Lets a type have `#[serde(try_from = "String")]`, so that serde makes the same check.
macro_rules! try_from_string {
    ($type:ident) => {
        impl TryFrom<String> for $type {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }
    };
}

/// The same for a type that only wraps its text, which also gets `as_str` and `Display`.
macro_rules! checked_text {
    ($type:ident) => {
        $crate::text::try_from_string!($type);

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.as_str())
            }
        }
    };
}

pub(crate) use {checked_text, try_from_string};
