//! `#[derive(Element)]`.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{Data, DeriveInput, Error, Result, parse_quote};

pub fn expand(mut item: DeriveInput) -> Result<TokenStream> {
    let Data::Struct(data) = &item.data else {
        return Err(Error::new_spanned(&item.ident, "only a struct can be an element"));
    };
    let types: Vec<_> = data.fields.iter().map(|field| &field.ty).collect();
    let members: Vec<_> = data.fields.members().collect();
    let names = members.iter().map(|member| member.to_token_stream().to_string());
    let bounds = &mut item.generics.make_where_clause().predicates;
    bounds.push(parse_quote! {
        Self: ::conga::__private::Pod + Send + Sync + Unpin + ::core::cmp::PartialEq + ::core::fmt::Debug
    });
    for each in &types {
        bounds.push(parse_quote!(#each: ::conga::Element));
    }
    let (name, (parameters, arguments, bounds)) = (&item.ident, item.generics.split_for_impl());
    Ok(quote! {
        impl #parameters ::conga::__private::Sealed for #name #arguments #bounds {}

        impl #parameters ::conga::Element for #name #arguments #bounds {
            const DATA_TYPE: ::conga::DataType = ::conga::DataType::Struct;
            const CODE: ::conga::__private::ElementCode = ::conga::__private::StructDigest::of::<Self>()
                #(.field::<#types>(#names, ::core::mem::offset_of!(Self, #members)))*
                .code();
        }

        impl #parameters ::conga::Buffer for #name #arguments #bounds {
            type Element = Self;

            fn memory(&mut self) -> ::conga::Memory<'_, Self> {
                ::core::slice::from_mut(self).into()
            }
        }
    })
}
