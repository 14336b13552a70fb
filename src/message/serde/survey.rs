//! Walks a value before it is serialised, to refuse one that is too deep for the stack or would not arrive as it is.

use conga_core::limits::Limits;
use serde::ser::{self, Serialize};

use crate::Error;

pub(super) fn check(value: &impl Serialize, limits: &Limits) -> Result<(), Error> {
    value.serialize(Survey { depth: 0, most: limits.nesting.get() }).map(drop).map_err(|Refusal(error)| *error)
}

pub(super) fn too_deep(most: usize) -> Error {
    Error::Limit { limit: "CONGA_MAX_NESTING", most, asked: most + 1 }
}

#[derive(Debug)]
struct Refusal(Box<Error>);

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Refusal {}

impl ser::Error for Refusal {
    fn custom<T: std::fmt::Display>(problem: T) -> Self {
        Self(Error::invalid(problem).into())
    }
}

/// What a value is written as.
#[derive(PartialEq)]
enum Written {
    Nil,
    Other,
}

#[derive(Clone, Copy)]
struct Survey {
    /// The arrays and maps around the value.
    depth: usize,
    most: usize,
}

impl Survey {
    fn descend(self, levels: usize) -> Result<Self, Refusal> {
        let depth = self.depth + levels;
        if depth > self.most { Err(Refusal(too_deep(self.most).into())) } else { Ok(Self { depth, ..self }) }
    }
}

macro_rules! scalars {
    ($written:ident: $($method:ident($($type:ty),*))*) => {$(
        fn $method(self, $(_: $type),*) -> Result<Written, Refusal> {
            Ok(Written::$written)
        }
    )*};
}

/// A variant is a map of one entry around its contents.
macro_rules! compounds {
    ($($method:ident($($type:ty),*) $levels:literal: $trait:ident $($part:ident($($key:ty)?))*;)*) => {
        macro_rules! openings {
            () => {$(
                type $trait = Self;

                fn $method(self, $(_: $type),*) -> Result<Self, Refusal> {
                    self.descend($levels)
                }
            )*};
        }

        $(impl ser::$trait for Survey {
            type Ok = Written;
            type Error = Refusal;

            $(fn $part<T: Serialize + ?Sized>(&mut self, $(_: $key,)? value: &T) -> Result<(), Refusal> {
                value.serialize(*self).map(drop)
            })*

            fn end(self) -> Result<Written, Refusal> {
                Ok(Written::Other)
            }
        })*
    };
}

type Name = &'static str;

compounds! {
    serialize_seq(Option<usize>) 1: SerializeSeq serialize_element();
    serialize_tuple(usize) 1: SerializeTuple serialize_element();
    serialize_tuple_struct(Name, usize) 1: SerializeTupleStruct serialize_field();
    serialize_tuple_variant(Name, u32, Name, usize) 2: SerializeTupleVariant serialize_field();
    serialize_map(Option<usize>) 1: SerializeMap serialize_key() serialize_value();
    serialize_struct(Name, usize) 1: SerializeStruct serialize_field(Name);
    serialize_struct_variant(Name, u32, Name, usize) 2: SerializeStructVariant serialize_field(Name);
}

impl ser::Serializer for Survey {
    type Ok = Written;
    type Error = Refusal;

    openings!();
    scalars!(Nil: serialize_none() serialize_unit());
    scalars! {
        Other: serialize_bool(bool) serialize_char(char) serialize_f32(f32) serialize_f64(f64)
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64) serialize_i128(i128)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64) serialize_u128(u128)
        serialize_str(&str) serialize_bytes(&[u8]) serialize_unit_struct(Name) serialize_unit_variant(Name, u32, Name)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<Written, Refusal> {
        if value.serialize(self)? == Written::Nil {
            let name = std::any::type_name::<T>();
            return Err(ser::Error::custom(format!("`Some` of an empty `{name}` would arrive as `None`")));
        }
        Ok(Written::Other)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Result<Written, Refusal> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T>(self, _: Name, _: u32, _: Name, value: &T) -> Result<Written, Refusal>
    where
        T: Serialize + ?Sized,
    {
        value.serialize(self.descend(1)?).map(|_| Written::Other)
    }
}
