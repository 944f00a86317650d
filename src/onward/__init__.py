from onward.errors import OnwardError
