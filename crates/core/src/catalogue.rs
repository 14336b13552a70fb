//! What the public enums of names have in common.
//!
//! strum's derives would put its traits, its error and the numbers on the wire into the public API.

/// Gives an enum `from_repr`; and with a description for errors, `ALL` and `FromStr` too.
macro_rules! catalogue {
    ($type:ident: $($variant:ident),*) => {
        impl $type {
            #[doc(hidden)]
            #[inline]
            pub const fn from_repr(number: u8) -> Option<Self> {
                $(if number == Self::$variant as u8 {
                    return Some(Self::$variant);
                })*
                None
            }
        }

        // No variant is left out.
        const _: fn($type) = |($($type::$variant)|*)| ();
    };
    ($type:ident, $what:literal: $($variant:ident),*) => {
        $crate::catalogue::catalogue!($type: $($variant),*);

        impl $type {
            /// Every variant. Later versions may have more.
            pub const ALL: &[Self] = &[$(Self::$variant),*];
        }

        impl std::str::FromStr for $type {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                $crate::element::parse(Self::ALL, text, $what)
            }
        }
    };
}

pub(crate) use catalogue;
